"""What a user of TRL would run for GRPO against a vLLM server. It writes down what it was sent.

A program of its own, since TRL is installed apart. It takes the base, the server's URL, that of a
server which returns sampling masks, and the output folder.
"""

import json
import sys
from pathlib import Path

import lorafleet
from tests.deployments.intake.readers import producers

STEPS = 4
TEMPERATURE = 0.7
PROMPTS = [f"Story {number}:" for number in range(8)]
GROUP_SIZE = 8


def vowels(completions, **_):
    return [sum(map(text.count, "aeiou")) for text in completions]


def move_off(last):
    """Sends the next step to the other replica. Routing may keep so small a batch on one."""
    with lorafleet.Client() as operator:
        for replica in operator.status().pools[0].replicas:
            operator.cordon(replica.id, undo=replica.id != last)


def train(base, url, output, steps=STEPS, **sampling):
    from datasets import Dataset
    from peft import LoraConfig
    from pyarrow import Table
    from trl import GRPOConfig, GRPOTrainer

    settings = GRPOConfig(
        output_dir=output,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=url,
        temperature=TEMPERATURE,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=GROUP_SIZE * len(PROMPTS),
        max_completion_length=12,
        generation_kwargs={"seed": 0},
        max_steps=steps,
        learning_rate=1e-2,
        lr_scheduler_type="constant",
        logging_steps=1,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        report_to="none",
        **sampling,
    )
    dataset = Dataset(Table.from_pydict({"prompt": PROMPTS}), fingerprint="stories")
    lora = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = GRPOTrainer(base, vowels, settings, train_dataset=dataset, peft_config=lora)

    replies = []

    def note(response, **_):
        if response.url.endswith("/v1/completions"):
            replies.append(response.json())
            trainer.model.save_pretrained(Path(output, f"policy-{len(replies) - 1}"))
            move_off(replies[-1]["choices"][0]["served"]["replica"])

    trainer.vllm_generation.vllm_client.session.hooks["response"].append(note)
    trainer.train()
    return {"replies": replies, "log": trainer.state.log_history[:steps]}


def use_the_other_clients(url, output):
    """The asynchronous trainer needs a GPU's attention kernels, but its client does not."""
    from trl.generation.async_vllm_client import AsyncVLLMClient
    from trl.generation.vllm_client import VLLMClient

    control, client = AsyncVLLMClient(url, timeout=120), VLLMClient(url)
    control.wait_for_server_ready()
    control.pause()
    control.load_lora_adapter("trl-policy-v9", f"{output}/policy-1")
    control.resume()
    client.model = "trl-policy-v9"
    options = {"n": 2, "max_tokens": 6, "temperature": TEMPERATURE}
    samples = [
        client.chat([[{"role": "user", "content": "Hi"}]], **options),
        client.generate([[5, 6, 7]], features=[None], **options),  # by /inference/v1/generate
    ]
    try:
        full_sync = client.get_world_size()
    except Exception as error:
        full_sync = str(error)
    server = [control.get_dtype(), control.get_max_model_len()]
    return {"samples": samples, "full_sync": full_sync, "server": server}


def main(base, url, masking_url, output):
    producers.prepare()
    seen = train(base, url, output) | use_the_other_clients(url, output)
    truncated = train(base, masking_url, f"{output}/truncated", steps=2, top_k=8, top_p=0.9)
    seen["truncated_log"] = truncated["log"]
    Path(output, "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
