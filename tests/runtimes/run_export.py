"""Runs an export in one runtime, with that runtime's own API. It needs only NumPy and the runtime.

    python run_export.py RUNTIME MODEL_FILE INPUTS.npz OUTPUTS.npz

It prints the runtime's version and, for LiteRT's GPU delegate, how many operators that took, as one line of JSON.
"""

import json
import sys

import numpy as np

SIGNATURE = "serving_default"


def run_onnxruntime(model_path, inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(model_path)
    output_names = [output.name for output in session.get_outputs()]
    return dict(zip(output_names, session.run(None, inputs), strict=True)), {"version": onnxruntime.__version__}


def run_openvino(model_path, inputs):
    import openvino

    # The default precision is bfloat16 or float16 on a CPU that has it.
    model = openvino.Core().compile_model(model_path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    results = model(inputs)
    return {name: results[port] for port in model.outputs for name in port.names}, {"version": openvino.__version__}


def run_compiled_model(model_path, inputs, use_gpu=False):
    import ai_edge_litert
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.gpu_options import GpuOptions
    from ai_edge_litert.hardware_accelerator import HardwareAccelerator
    from ai_edge_litert.options import Options

    options = Options(hardware_accelerators=HardwareAccelerator.CPU)
    if use_gpu:
        accelerators = HardwareAccelerator.GPU | HardwareAccelerator.CPU
        options = Options(hardware_accelerators=accelerators, gpu_options=GpuOptions(enforce_f32=True))
    model = CompiledModel.from_file(model_path, options=options)
    output_details = model.get_output_tensor_details(SIGNATURE)
    input_buffers = {name: model.create_input_buffer_by_name(SIGNATURE, name) for name in inputs}
    output_buffers = {name: model.create_output_buffer_by_name(SIGNATURE, name) for name in output_details}
    for name, array in inputs.items():
        input_buffers[name].write(array)
    model.run_by_name(SIGNATURE, input_buffers, output_buffers)
    outputs = {}
    for name, details in output_details.items():
        values = output_buffers[name].read(int(np.prod(details["shape"])), np.dtype(details["dtype"]).type)
        outputs[name] = values.reshape(details["shape"])
    report = {"version": ai_edge_litert.__version__}
    if use_gpu:
        metrics = model.get_delegation_metrics()
        gpu_metrics = [x for x in metrics["accelerators"] if x["hardware_type"] & HardwareAccelerator.GPU]
        report["operator_count"] = metrics["total_node_count"]
        report["gpu_operator_count"] = sum(x["delegated_node_count"] for x in gpu_metrics)
    return outputs, report


def run_gpu_delegate(model_path, inputs):
    return run_compiled_model(model_path, inputs, use_gpu=True)


RUN_FUNCTIONS = {
    "onnxruntime": run_onnxruntime,
    "openvino": run_openvino,
    "compiled-model": run_compiled_model,
    "gpu-delegate": run_gpu_delegate,
}

if __name__ == "__main__":
    runtime_name, model_path, inputs_path, outputs_path = sys.argv[1:]
    outputs, report = RUN_FUNCTIONS[runtime_name](model_path, dict(np.load(inputs_path)))
    np.savez(outputs_path, **outputs)
    print(json.dumps(report))
