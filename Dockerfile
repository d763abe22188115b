# One image for the operator, the router, the sidecar and the command line.
# BASE replaces both images below. COMPILER then names one with the same Python and a C compiler.
ARG BASE
ARG COMPILER=${BASE:-python:3.11-bookworm}

FROM ${COMPILER} AS build
WORKDIR /src
COPY requirements.txt ./
RUN python -m venv /opt/tandem && /opt/tandem/bin/pip install --no-cache-dir --no-deps -r requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY crds crds
COPY templates templates
COPY native native
COPY operator operator
RUN /opt/tandem/bin/pip install --no-cache-dir --no-deps . && /opt/tandem/bin/pip check
RUN if command -v gcc; then \
      /opt/tandem/bin/pip install --no-cache-dir --no-deps --target /src/mypyc -r native/requirements.txt \
      && PYTHONPATH=/src/mypyc /opt/tandem/bin/python native/build.py /opt/tandem/lib/python3.*/site-packages; \
    else \
      echo "No gcc: router and sidecar will be interpreted, and use more CPU. Set COMPILER." >&2; \
    fi

FROM ${BASE:-python:3.11-slim-bookworm}
COPY --from=build /opt/tandem /opt/tandem
ENV PATH=/opt/tandem/bin:$PATH PYTHONUNBUFFERED=1
# A number, so that the kubelet can verify runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["tandem"]
