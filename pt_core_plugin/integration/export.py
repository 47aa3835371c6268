"""Export of the network for inference."""

import copy
import io
import warnings
from pathlib import Path
from types import MethodType
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_tabular import TabularModel
from pytorch_tabular.models.common.layers import AppendCLSToken
from torch import Tensor, nn

from pt_core_plugin.config_utils import check_choice
from pt_core_plugin.data.table import Batch
from pt_core_plugin.integration.arguments import require_head, require_model
from pt_core_plugin.integration.datamodule import Datamodule
from pt_core_plugin.integration.isolation import silence_lightning
from pt_core_plugin.integration.saving import expand_local_path, write_atomically
from pt_core_plugin.nn.backbones import get_backbone_capabilities
from pt_core_plugin.preprocessing.separators import check_separator_is_known
from pt_core_plugin.serialization.onnx_graph import RawGraph

_MIN_OPSET, _MIN_RAW_OPSET = 11, 13
_MAX_OPSET = 20  # the last that torch's tracing exporter writes, and the first with RegexFullMatch


class _NetworkGraph(nn.Module):
    """The network with tensors for arguments and one output: logits, regression outputs or embeddings."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        output = self.model(dict(zip(("categorical", "continuous", "trend"), inputs, strict=False)))
        return output["logits"] if isinstance(output, dict) else output


def _require_trend(network: nn.Module, arguments: tuple[Batch]) -> None:
    """A forward pre-hook of exported networks. Without `trend`, their outputs would differ from `predict`."""
    if "trend" not in arguments[0]:
        raise ValueError(
            "This regressor extrapolates, so its batch needs the key 'trend'. Take the batch from "
            "`datamodule.prepare_inference_dataloader`, or export with kind='onnx' and raw=True."
        )


def _append_token(self: AppendCLSToken, x: Tensor) -> Tensor:
    return torch.cat([x, self.weight.view(1, 1, -1).expand(x.shape[0], -1, -1)], dim=1)


def save_model_for_inference(
    model: TabularModel,
    path: str | Path,
    kind: str = "pytorch",
    onnx_export_params: dict[str, Any] | None = None,
    *,
    raw: bool = False,
) -> bool:
    """Export the network without samplers or training rows.

    Args:
        model: A pretrained or fitted model.
        path: The output file, which is replaced atomically.
        kind: `"pytorch"` for a pickled module, or `"onnx"`.
        onnx_export_params: Further arguments of `torch.onnx.export`.
        raw: Whether an ONNX file takes raw columns and returns predictions. Otherwise it has no preprocessing.

    Returns:
        `True`, as in pytorch-tabular.
    """
    require_model(model, "save_model_for_inference")
    check_choice("kind", kind, ["pytorch", "onnx"])
    if raw and kind != "onnx":
        raise ValueError("raw=True needs kind='onnx'.")
    if raw:
        _check_raw_export(model)
    path, onnx_settings = expand_local_path(path), dict(onnx_export_params or {})
    if kind == "onnx":
        onnx_settings["opset_version"] = _choose_opset(model, onnx_settings.get("opset_version"), raw=raw)
    network = copy.deepcopy(model.model).cpu().eval()
    network.corruption_source.samplers.clear()
    network.objective.distillation_targets = None
    trend_count = len(model.datamodule.extrapolators)
    if kind == "pytorch":
        if trend_count:
            network.register_forward_pre_hook(_require_trend)
        write_atomically(path, lambda file: torch.save(network, file))
        return True
    backbones = [model.config.encoder_config, *model.config.encoder_config.get("model_configs", [])]
    if not all(get_backbone_capabilities(backbone._model_name).exports_to_onnx for backbone in backbones):
        raise NotImplementedError("NODE's activations cannot be exported to ONNX. Use kind='pytorch'.")
    if raw:
        exported = _export_raw_onnx(network, model.datamodule, onnx_settings)
    else:
        exported = _export_onnx(network, _NetworkGraph(network), onnx_settings, trend_count)
    write_atomically(path, lambda file: file.write(exported))
    return True


def _check_raw_export(model: TabularModel) -> None:
    """Raise an error that names the settings of `model` which `raw=True` does not support."""
    require_head(model, "raw=True")
    data = model.datamodule
    unsupported = {
        "continuous_feature_transform": data.preprocessor.scaling.transformer is not None,
        "only ignored columns": len(data.preprocessor.ignored) == len(data.preprocessor.names),
        "date_columns": bool(data.preprocessor.other_encoders),
        f"the text columns {data.preprocessor.text_columns}": bool(data.preprocessor.text_columns),
        "a target_transform": data.do_target_transform,
        "several classification targets": len(data.classes) > 1,
    }
    for name in data.preprocessor.continuous:
        check_separator_is_known(name, data.preprocessor.column_formats.get(name))
    if names := [name for name, is_used in unsupported.items() if is_used]:
        raise NotImplementedError(f"raw=True cannot export a model with {' and '.join(names)}. Use raw=False.")


def _choose_opset(model: TabularModel, opset: int | None, *, raw: bool) -> int | None:
    """Validate `opset_version`. `None` leaves the choice to torch."""
    if opset is None:
        return _MAX_OPSET if raw else None
    minimum = _MIN_RAW_OPSET if raw else _MIN_OPSET
    if opset not in range(minimum, _MAX_OPSET + 1):
        raise ValueError(f"opset_version must be from {minimum} to {_MAX_OPSET} with raw={raw}, got {opset!r}.")
    preprocessor = model.datamodule.preprocessor
    for name, categories in zip(preprocessor.categorical, preprocessor.categories, strict=False):
        if raw and opset < _MAX_OPSET and any(isinstance(category, str) for category in categories):
            raise ValueError(
                f"raw=True needs opset_version={_MAX_OPSET} to normalize the strings of column {name!r}, got {opset}."
            )
    return opset


def _export_raw_onnx(network: Any, data: Datamodule, onnx_settings: dict[str, Any]) -> bytes:
    import onnx

    from pt_core_plugin.serialization.onnx_columns import add_column_inputs

    classes = data.classes[0] if data.classes else []
    graph = RawGraph(network, data.preprocessor, data.extrapolators, is_classifier=bool(classes))
    outputs = {"output_names": ["output", "index"] if classes else ["output"]}
    exported = onnx.load_from_string(_export_onnx(network, graph, onnx_settings | outputs))
    add_column_inputs(exported, data.preprocessor, classes)
    return exported.SerializeToString()


def _export_onnx(network: Any, graph: nn.Module, onnx_settings: dict[str, Any], trend_count: int = 0) -> bytes:
    """Trace `graph`. pytorch-tabular's export swaps the input names and fixes the batch size, so it is not used.

    If `trend_count` is positive, the graph has a third input, `trend`, with that many columns.
    """
    for module in network.modules():
        if isinstance(module, AppendCLSToken):  # FTTransformer's class token would fix the batch size.
            module.forward = MethodType(_append_token, module)
    with silence_lightning():
        # Tracing reads every attribute, this one too. The explicit environment skips cluster detection.
        network.trainer = pl.Trainer(logger=False, accelerator="cpu", plugins=LightningEnvironment())
    schema = network.schema
    continuous_count = schema.derived_indices.start if isinstance(graph, RawGraph) else schema.continuous
    continuous_dtype = torch.float64 if isinstance(graph, RawGraph) else torch.float32
    inputs = {
        "categorical": torch.zeros(3, len(schema.cardinalities), dtype=torch.long),
        "continuous": torch.zeros(3, continuous_count, dtype=continuous_dtype),
    }
    if trend_count:
        inputs["trend"] = torch.zeros(3, trend_count)
    output_names = onnx_settings.get("output_names", ["output"])
    dynamic_axes = {name: {0: "batch_size"} for name in (*inputs, *output_names)}
    settings = {"dynamo": False, "dynamic_axes": dynamic_axes} | onnx_settings
    settings |= {"input_names": list(inputs), "output_names": output_names}
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        file = io.BytesIO()
        torch.onnx.export(graph.eval(), tuple(inputs.values()), file, **settings)  # type: ignore[arg-type]
    return file.getvalue()
