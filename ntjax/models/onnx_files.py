"""ONNX files: run by onnxruntime, with a differentiable stand-in where the graph allows one."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from ntjax.classifier import Classifier
from ntjax.errors import UsageError, import_extra, require
from ntjax.models import onnx_graph
from ntjax.models.adapters import Adapted
from ntjax.storage import digest


class _Session:
    def __init__(self, path: Path) -> None:
        onnx, onnxruntime = import_extra("onnx", "onnx"), import_extra("onnxruntime", "onnx")
        require(path.is_file(), f"There is no ONNX file at {path}.")
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # JAX needs the cores in between.
        try:
            self.model = onnx.load(path)
            self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no base class.
            raise UsageError(f"{path} is not an ONNX model that onnxruntime runs: {str(error)[:150]}") from error
        inputs = self.session.get_inputs()
        require(len(inputs) == 1 and len(inputs[0].shape) == 4, f"{path} must take one input, a batch of images.")
        self.input = inputs[0]
        dtypes = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
        require(self.input.type in dtypes, f"{path} takes {self.input.type}. Wrap it with ntjax.from_predictor.")
        self.dtype = dtypes[self.input.type]
        # Dynamic quantisation takes its ranges from the whole batch, so each image has to go alone.
        dynamic = any(node.op_type.startswith("DynamicQuantize") for node in self.model.graph.node)
        self.alone, self.batch = dynamic, self.input.shape[0] if isinstance(self.input.shape[0], int) else 0

    def __call__(self, _: None, images: np.ndarray) -> np.ndarray:
        stride, outputs = 1 if self.alone else self.batch or len(images), []
        for start in range(0, len(images), stride):
            part = np.asarray(images[start : start + stride], self.dtype)
            full = np.resize(part, (self.batch or len(part), *part.shape[1:]))
            outputs.append(self.session.run(None, {self.input.name: full})[0][: len(part)])
        return np.concatenate(outputs).astype(np.float32)


def from_onnx(path: str | Path, **processing: Any) -> Classifier:
    """An ONNX classifier, which only predicts. Its layout, size and batch size are read from the file."""
    session = _Session(Path(path).expanduser())
    shape = session.input.shape
    defaults: dict[str, Any] = {
        "layout": "NCHW" if shape[1] in (1, 3) else "NHWC",
        "size": shape[2] if isinstance(shape[2], int) else None,
    }
    fingerprint = digest(session.model.SerializeToString())
    return Classifier(Adapted(session, **(defaults | processing), fingerprint=fingerprint), differentiable=False)


def stand_in(model: Classifier) -> Classifier:
    """The float network with an ONNX file's own weights and ranges, or `NotImplementedError` with the reason."""
    adapted = model.apply
    if not (isinstance(adapted, Adapted) and isinstance(adapted.function, _Session)):
        raise NotImplementedError("it is not an ONNX file")
    function, weights = onnx_graph.translate(adapted.function.model, adapted.function.batch)
    return Classifier(dataclasses.replace(adapted, function=function), weights)
