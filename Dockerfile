# One image for the operator, the router, the sidecar and the command line.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
WORKDIR /src
COPY requirements.txt ./
RUN python -m venv /opt/tandem && /opt/tandem/bin/pip install --no-cache-dir --no-deps -r requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY crds crds
COPY templates templates
COPY operator operator
RUN /opt/tandem/bin/pip install --no-cache-dir --no-deps . && /opt/tandem/bin/pip check

FROM ${BASE}
COPY --from=build /opt/tandem /opt/tandem
ENV PATH=/opt/tandem/bin:$PATH PYTHONUNBUFFERED=1
# A number, so that the kubelet can verify runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["tandem"]
