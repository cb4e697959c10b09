"""Each runtime, called as its own docs say. The last two run in their toolchains."""


def onnx(file, inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(file)
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, inputs), strict=True))


def litert(file, inputs):
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(str(file)).get_signature_runner()(**inputs)


def openvino(file, inputs):
    """The toolchain lacks the telemetry package."""
    import openvino

    compiled = openvino.Core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return {name: array for port, array in compiled(inputs).items() for name in port.names}
