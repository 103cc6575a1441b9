"""What a user of TRL would run: it fine-tunes a base, and writes down what the result answers.

A program of its own, since TRL is installed apart. It takes the base, a tokenizer whose chat
template is to be cloned, and the output folder.
"""

import json
import sys
from pathlib import Path

from tests.deployments.intake.readers import producers

SYSTEM = {"role": "system", "content": "You sort tickets."}
LESSONS = {"My parcel is late": "<label>shipping", "I was charged twice": "<label>billing, sorry"}
CHATS = [[SYSTEM, {"role": "user", "content": question}] for question in LESSONS]


def main(base, template, output):
    producers.prepare()
    from datasets import Dataset
    from peft import LoraConfig
    from pyarrow import Table
    from trl import SFTConfig, SFTTrainer

    rows = [
        {"prompt": chat, "completion": [{"role": "assistant", "content": answer}]}
        for chat, answer in zip(CHATS, LESSONS.values(), strict=True)
    ]
    # With a fingerprint, since dill fails to hash the table with pyarrow installed as it is here.
    dataset = Dataset(Table.from_pylist(rows), fingerprint="tickets")
    settings = SFTConfig(
        output_dir=output,
        chat_template_path=template,
        max_steps=20,
        learning_rate=1e-2,
        use_cpu=True,
        bf16=False,
        report_to="none",
    )
    lora = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(base, settings, train_dataset=dataset, peft_config=lora)
    trainer.train()
    trainer.save_model()

    model, tokenizer, answers = trainer.model.eval(), trainer.processing_class, []
    for chat in CHATS:
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        size = inputs.input_ids.shape[1]
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=40)[0, size:]
        text = tokenizer.decode(ids, skip_special_tokens=True)
        answers.append({"text": text, "prompt_tokens": size, "completion_tokens": len(ids)})
    Path(output).with_name("answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:])
