"""Times attention, a training step and beam search on a GPU, with Keras on JAX. It needs no data and no TensorFlow.

PyTorch and transformers are compared if they are installed. Sides that share weights must agree, or the run fails.

    python benchmarks/gpu.py [attention] [training] [search]
    python benchmarks/gpu.py --toy    # checks the script on a CPU; those times mean nothing
"""

import argparse
import importlib
import importlib.util
import os

PARTS = ("attention", "training", "search")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"Any of {', '.join(PARTS)}. Defaults to all.")
    parser.add_argument("--toy", action="store_true", help="Use sizes that a CPU runs in seconds.")
    parser.add_argument("--rounds", type=int, default=7, help="Interleaved rounds, of which the median is reported.")
    parser.add_argument("--torch-compile", action="store_true", help="Also train with `torch.compile`.")
    arguments = parser.parse_args()
    if set(arguments.parts) - set(PARTS):
        parser.error(f"each part must be one of {', '.join(PARTS)}. Received: {arguments.parts}")
    os.environ["KERAS_BACKEND"] = "jax"
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves memory for PyTorch
    import jax

    if jax.default_backend() == "cpu" and not arguments.toy:
        parser.error("JAX has no accelerator. Install `jax[cuda13]`, or pass --toy to check the script.")
    packages = [name for name in ("keras", "jax", "torch", "transformers") if importlib.util.find_spec(name)]
    versions = [f"{name} {importlib.import_module(name).__version__}" for name in packages]
    print(f"{jax.devices()[0].device_kind}; {', '.join(versions)}\n", flush=True)
    for part in arguments.parts or PARTS:
        importlib.import_module(f"gpu_{part}").run_benchmark(arguments)


if __name__ == "__main__":
    main()
