import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Test models are tiny, and the test processes already use every core.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")
# Tracing creates millions of long-lived objects, which the garbage collector would scan repeatedly.
gc.set_threshold(200_000)

from hypothesis import HealthCheck, settings  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=15, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
