"""Plain TensorRT: a quantized matrix product, from ONNX to numbers."""

from __future__ import annotations

from array import array
from pathlib import Path

import tensorrt as trt

from .driver import Driver
from .stage import Options, require

SIZE = 32
# Small integers, which INT8 and FP8 hold exactly.
INPUT = array("f", (index * 5 % 7 - 3 for index in range(SIZE * SIZE)))
WEIGHTS = array("f", (index * 3 % 5 - 2 for index in range(SIZE * SIZE)))
FLOAT, ONNX_TYPES = 1, {"int8": 3, "fp8": 17}
ENGINE = Path("product.engine")


def varint(number: int) -> bytes:
    return (
        bytes([number])
        if number < 128
        else bytes([number & 127 | 128]) + varint(number >> 7)
    )


def message(*fields: tuple[int, int | str | bytes]) -> bytes:
    """Protocol buffers by field number, as TensorRT's images often have no onnx package."""
    encoded = b""
    for number, value in fields:
        if isinstance(value, int):
            encoded += varint(number << 3) + varint(value)
        else:
            content = value.encode() if isinstance(value, str) else value
            encoded += varint(number << 3 | 2) + varint(len(content)) + content
    return encoded


def onnx_model(precision: str) -> bytes:
    def node(operator: str, output: str, *inputs: str) -> tuple[int, bytes]:
        return 1, message(
            *((1, name) for name in inputs), (2, output), (3, output), (4, operator)
        )

    def constant(
        name: str, kind: int, content: bytes, *shape: int
    ) -> tuple[int, bytes]:
        return 5, message(
            *((1, size) for size in shape), (2, kind), (8, name), (9, content)
        )

    def matrix(name: str) -> bytes:
        shape = message(*[(1, message((1, SIZE)))] * 2)
        return message((1, name), (2, message((1, message((1, FLOAT), (2, shape))))))

    graph = message(
        *(
            node("QuantizeLinear", f"{name}_small", name, "scale", "zero")
            for name in "xw"
        ),
        *(
            node("DequantizeLinear", f"{name}_back", f"{name}_small", "scale", "zero")
            for name in "xw"
        ),
        node("MatMul", "y", "x_back", "w_back"),
        (2, "product"),
        constant("w", FLOAT, WEIGHTS.tobytes(), SIZE, SIZE),
        constant("scale", FLOAT, array("f", [1]).tobytes()),
        constant("zero", ONNX_TYPES[precision], b"\0"),
        (11, matrix("x")),
        (12, matrix("y")),
    )
    # IR version 9 and operator set 19 are the first with FP8.
    return message((1, 9), (7, graph), (8, message((2, 19))))


def build(options: Options) -> str:
    logger = trt.Logger(trt.Logger.WARNING)
    builder = trt.Builder(logger)
    # Version 11 is always strongly typed.
    typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if typed is None else 1 << int(typed))
    parser = trt.OnnxParser(network, logger)
    is_parsed = parser.parse(onnx_model(options.precision))
    errors = "; ".join(
        str(parser.get_error(index)) for index in range(parser.num_errors)
    )
    require(is_parsed, f"TensorRT cannot parse the model: {errors}")
    engine = builder.build_serialized_network(network, builder.create_builder_config())
    require(engine is not None, "TensorRT built no engine")
    ENGINE.write_bytes(bytes(engine))
    return f"{options.precision}, from ONNX, with TensorRT {trt.__version__}"


def run(_: Options) -> str:
    driver = Driver()
    driver.use(driver.devices()[0])
    logger = trt.Logger(trt.Logger.WARNING)
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(ENGINE.read_bytes())
    require(engine is not None, "TensorRT cannot load its own engine")
    context, content = engine.create_execution_context(), INPUT.tobytes()
    addresses = {"x": driver.upload(content), "y": driver.upload(bytes(len(content)))}
    for name, address in addresses.items():
        context.set_tensor_address(name, address.value)
    require(context.execute_async_v3(0), "the engine did not run")
    found, span = array("f", driver.download(addresses["y"], len(content))), range(SIZE)
    right = [
        sum(INPUT[i * SIZE + k] * WEIGHTS[k * SIZE + j] for k in span)
        for i in span
        for j in span
    ]
    require(
        all(abs(one - other) < 0.01 for one, other in zip(found, right)),
        "the engine computed wrong numbers",
    )
    return "the right numbers"
