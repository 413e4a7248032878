"""Tells those who try TorchScript, or the ONNX exporter that rests on it, what to use."""

from typing import Any, NoReturn


def refuse(*_: Any) -> NoReturn:
    raise RuntimeError(
        "order_calib supports neither torch.jit.script nor the ONNX exporter of dynamo=False. Use "
        "torch.export.export, torch.onnx.export with dynamo=True, or torch.jit.trace."
    )


def refuse_scripting(*classes_and_functions: Any) -> None:
    for each in classes_and_functions:
        each.__prepare_scriptable__ = refuse
