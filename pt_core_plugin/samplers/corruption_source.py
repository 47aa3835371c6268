"""A model's sources of replacement values: its training rows, and the samplers that were fitted on them."""

from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor, nn

from pt_core_plugin.corruption import corrupt_from_marginals, sample_mask
from pt_core_plugin.data.table import EncodedTable, Schema
from pt_core_plugin.samplers import SAMPLERS, Sampler, fit_sampler


class SamplerSpec(NamedTuple):
    """A sampler's name, and whether it replaces several columns of a row at once, on which `"auto"` depends."""

    sampler: str
    multi_column: bool

    @property
    def key(self) -> str:
        """The name of the fitted sampler in a state dict."""
        if self.sampler != "auto":
            return self.sampler
        return "auto_several" if self.multi_column else "auto_one"


class TrainingDataCache:
    """The training rows, and the samplers that were fitted on them by seed and key. A tuner's models share one."""

    def __init__(self, rows: EncodedTable) -> None:
        self.rows = self._device_rows = rows
        self.samplers: dict[tuple[int, str], Sampler] = {}

    def get_rows(self, device: torch.device) -> EncodedTable:
        """Returns the rows on `device`. The copy is cached until another device is requested."""
        if self._device_rows.device != device:
            with torch.inference_mode(False):
                self._device_rows = self.rows.to(device)
        return self._device_rows


class CorruptionSource(nn.Module):
    """Corrupts rows with values from the marginal distributions or from a sampler.

    The samplers are in the state dict as `<key>.<sampler name>.<tensor name>`, and loading creates them. They are not
    submodules, so optimizers, DDP and precision casts ignore them. `data_cache` is never saved.

    Args:
        schema: The columns of the rows.
        specs: The samplers that training needs.
        seed: The seed with which samplers are fitted.
    """

    def __init__(self, schema: Schema, specs: list[SamplerSpec], seed: int) -> None:
        super().__init__()
        self.schema, self.specs, self.seed = schema, specs, seed
        self.samplers: dict[str, Sampler] = {}
        self.data_cache: TrainingDataCache | None = None
        for spec in specs:
            SAMPLERS.get(spec.sampler, Sampler).check_column_count(schema.columns)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"data_cache": None}

    def fit(self, device: torch.device, *, progress: bool) -> None:
        for spec in self.specs:
            self.get_sampler(spec, device, progress=progress)

    def get_sampler(self, spec: SamplerSpec, device: torch.device, *, progress: bool = False) -> Sampler:
        """Returns the sampler on `device`, and fits it first if necessary."""
        sampler = self.samplers.get(spec.key)
        if sampler is None or sampler.marginals.table.device != device:
            with torch.inference_mode(False):
                self.samplers[spec.key] = (sampler or self._fit_sampler(spec, device, progress)).to(device)
        return self.samplers[spec.key]

    def _fit_sampler(self, spec: SamplerSpec, device: torch.device, progress: bool) -> Sampler:
        if self.data_cache is None:
            raise ValueError(f"This model has no fitted {spec.sampler!r} sampler, and no rows to fit one on.")
        if (self.seed, spec.key) not in self.data_cache.samplers:
            fitted = {sampler.name: sampler.to(device) for sampler in self.samplers.values()}
            rows, generator = self.data_cache.get_rows(device), Generator(device).manual_seed(self.seed)
            self.data_cache.samplers[self.seed, spec.key] = fit_sampler(
                spec.sampler, rows, generator, multi_column=spec.multi_column, progress=progress, fitted=fitted
            )
        return self.data_cache.samplers[self.seed, spec.key]

    def release_device_memory(self) -> None:
        """Moves the samplers and the cached rows to the CPU."""
        samplers = list(self.samplers.values())
        if self.data_cache is not None:
            self.data_cache.get_rows(torch.device("cpu"))
            samplers += self.data_cache.samplers.values()
        for sampler in samplers:
            sampler.cpu()

    def get_source_rows(self, rows: EncodedTable) -> EncodedTable:
        """Returns all training rows on the device of `rows`, or `rows` itself if the model has no training rows."""
        return rows if self.data_cache is None else self.data_cache.get_rows(rows.device)

    def corrupt(
        self, rows: EncodedTable, probability: float, generator: Generator, spec: SamplerSpec | None = None
    ) -> tuple[EncodedTable, Tensor]:
        """Returns the rows with each value replaced with that `probability`, and the mask of the replaced values.

        Without a `spec`, the new values come from the marginal distributions.
        """
        if spec is None:
            return corrupt_from_marginals(rows, probability, self.get_source_rows(rows), generator)
        mask = sample_mask(rows, probability, generator)
        with torch.autocast(rows.device.type, enabled=False):
            return self.get_sampler(spec, rows.device).swap(rows, mask, generator), mask

    def replace(self, rows: EncodedTable, columns: Tensor, generator: Generator, spec: SamplerSpec) -> Tensor:
        """Returns the `replacements` argument of `compute_core_penalty`. Sampling is in float32."""
        with torch.autocast(rows.device.type, enabled=False):
            sampler = self.get_sampler(spec, rows.device)
            if not rows.schema.derived_sources:
                return sampler.replace(rows, columns, generator)
            masks = columns.expand(-1, len(rows))[..., None] == rows.schema.get_layout(rows.device).source_indices
            return torch.stack([sampler.swap(rows, mask, generator).values for mask in masks])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for key, sampler in self.samplers.items():
            sampler.state_dict(destination=destination, prefix=f"{prefix}{key}.{sampler.name}.", keep_vars=keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        states: dict[tuple[str, str], dict[str, Tensor]] = {}
        for path, value in state_dict.items():
            if path.startswith(prefix):
                key, sampler_name, tensor_name = path.removeprefix(prefix).split(".", 2)
                states.setdefault((key, sampler_name), {})[tensor_name] = value
        for (key, sampler_name), state in states.items():
            self.samplers[key] = SAMPLERS[sampler_name](self.schema).requires_grad_(False)
            self.samplers[key].load_state_dict(state)
