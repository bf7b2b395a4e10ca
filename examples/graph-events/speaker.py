import json
import time

from pyovms import Tensor


class OvmsPythonModel:
    def execute(self, inputs):
        for word in inputs[0].json["text"].split():
            yield [Tensor("output", json.dumps({"word": word}).encode())]
            time.sleep(0.3)
