"""What an export says of OpenVINO. The model takes the ONNX graph's own tensors."""

from stages.lib.declare.deployment import Deployment


class OpenvinoDeployment(Deployment):
    def notes(self) -> list[str]:
        needed = self.provenance.get("options", {}).items()
        return [
            *(
                f"Compile the model with {key}: {value}, as run.py does, or OpenVINO may crash."
                for key, value in needed
            ),
            "run.py sets INFERENCE_PRECISION_HINT to f32 and DYNAMIC_QUANTIZATION_GROUP_SIZE to 0, as scoring did.",
            "pip also installs openvino-telemetry. run.py blocks its import, and other programs may not.",
        ]


DEPLOYMENT = OpenvinoDeployment
