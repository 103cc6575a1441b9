"""From a canonical file to the form that the layers apply."""

from dataclasses import replace
from pathlib import Path

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.engines.builtin.batch import Adapter
from lorafleet_deployments.engines.builtin.model import Model
from lorafleet_deployments.engines.fit import fitting_updates
from lorafleet_store.formats import canonical
from lorafleet_store.records import Module


class AdapterReader:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._modules = {
            path: Module(kind=site.kind, shape=site.shape) for path, site in model.sites.items()
        }

    def read(self, file: Path) -> Adapter:
        stored = canonical.Adapter(file, is_mapped=True)
        if activation_tokens := stored.header.activation_tokens:
            self._check_switchable(stored)
        adapter = self._model.pack(fitting_updates(stored, self._modules))
        if not activation_tokens:
            return adapter
        dormant = replace(adapter, terms=None)
        return replace(adapter, activation_tokens=activation_tokens, dormant=dormant)

    def _check_switchable(self, stored: canonical.Adapter) -> None:
        for path, module in self._modules.items():
            if module.kind == "embedding" and stored.shapes.get(path, {}).keys() & {"a", "gain"}:
                raise AdapterRefusedError(f"Activation tokens cannot switch the LoRA on {path}.")
