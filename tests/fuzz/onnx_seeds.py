"""Writes ONNX's node tests into the given folder, with their small inputs as initializers."""

import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case import node

LONGEST = 16384

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for case in node.collect_testcases(None):
        graph = case.model.graph
        for port, value in list(zip(graph.input, case.data_sets[0][0], strict=True))[1:]:
            if isinstance(value, np.ndarray | np.generic) and value.size <= 64:
                graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), port.name))
        if case.model.ByteSize() <= LONGEST:
            (folder / case.name).write_bytes(case.model.SerializeToString())
