"""A Transformers text classifier behind LitServe, with batching. Usage: MODEL PATH BATCH_SIZE PORT"""

import sys

import litserve
import transformers


class Classifier(litserve.LitAPI):
    def setup(self, device):
        self.pipeline = transformers.pipeline("text-classification", self.folder, device=device)

    def decode_request(self, request):
        return request["inputs"]

    def predict(self, texts):
        return self.pipeline(texts, batch_size=len(texts), truncation=True)

    def encode_response(self, output):
        return [output]


if __name__ == "__main__":
    folder, path, batch_size, port = sys.argv[1:]
    api = Classifier(max_batch_size=int(batch_size), batch_timeout=0.01, api_path=path)
    api.folder = folder
    server = litserve.LitServer(api, accelerator="cpu", timeout=False)
    server.run(host="127.0.0.1", port=int(port), log_level="warning", generate_client_file=False)
