"""An ONNX model on MLServer."""

from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse
from onnx_session import Session


class OnnxModel(MLModel):
    async def load(self) -> bool:
        self.session = Session(self.settings.parameters.uri, self.settings.parameters.extra["threads"])
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        outputs = self.session.run({x.name: NumpyCodec.decode_input(x) for x in payload.inputs})
        tensors = [NumpyCodec.encode_output(name, y) for name, y in outputs.items()]
        return InferenceResponse(model_name=self.name, outputs=tensors)
