import os

# huggingface_hub reads this variable when it is imported. Under httpcore2 2.19, a wait of more than
# 24 days overflows on every new connection, so a value that means "forever" is cut to one day.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

# pytest-xdist starts one worker per core. torch and BLAS read this variable when they are imported,
# in the worker and in its subprocesses.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
