# docker build --file docker/Dockerfile --target cpu|cuda .
# Both targets share Python and Ray, which must be the same on every node. CUDA's libraries come with torch's wheels.

# The Python of .python-version, to the patch: Ray refuses a node whose patch differs from the head's.
FROM python:3.14.8-slim-bookworm AS interpreter
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

FROM interpreter AS wheel
WORKDIR /src
COPY . .
RUN pip install hatchling==1.33.0 && pip wheel --no-deps --no-build-isolation --wheel-dir /wheels .

FROM interpreter AS base
# Triton compiles its launchers with gcc at run time. Health checks use curl.
# Debian removes old versions of its packages, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 paceline \
    && useradd --uid 10001 --gid 10001 --create-home --no-log-init paceline \
    && install --directory --owner 10001 --group 10001 /srv/store /srv/mlflow
COPY docker/ray_bootstrap_config.yaml /home/paceline/
COPY docker/requirements/common.txt /requirements/
# Not into a virtual environment: KubeRay may start a login shell, which resets PATH.
RUN pip install --no-deps --requirement /requirements/common.txt
# Ray posts one report even when usage statistics are off, unless it has no address to post to.
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off MLFLOW_DISABLE_TELEMETRY=true
# Whatever need not outlive a container goes to /tmp, so that the rest can be read-only.
ENV HOME=/home/paceline PACELINE_HOME=/tmp/paceline XDG_CACHE_HOME=/tmp/cache MPLCONFIGDIR=/tmp/cache/matplotlib \
    TRITON_CACHE_DIR=/tmp/cache/triton CUDA_CACHE_PATH=/tmp/cache/cuda PYTHONUNBUFFERED=1
WORKDIR /tmp
CMD ["paceline", "serve", "--host", "0.0.0.0"]

FROM base AS cuda
COPY docker/requirements/cuda.txt /requirements/
RUN pip install --no-deps --requirement /requirements/cuda.txt
COPY --from=wheel /wheels /wheels
RUN pip install --no-deps /wheels/*.whl && pip check
# Where GKE mounts the driver. NVIDIA's container toolkit needs no path.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001

FROM base AS cpu
COPY docker/requirements/cpu.txt /requirements/
RUN pip install --no-deps --requirement /requirements/cpu.txt
COPY --from=wheel /wheels /wheels
RUN pip install --no-deps /wheels/*.whl && pip check
USER 10001:10001
