# edgekiln builds this with no network, from this folder plus wheels/ and conda/, which it downloads from the locks.
ARG BASE=python:3.11.16-slim-bookworm@sha256:528257d48c1da0dcecc2e725d1ae34498d60c965f1241e39cd6a85a8859bdf84

# A stage of its own keeps the downloads out of the image. Python comes from conda.lock, like Vulkan.
# The import compiles only the modules that are used.
FROM ${BASE} AS install
ARG BUILD
LABEL edgekiln.install=${BUILD}
COPY . /context
RUN /context/conda/micromamba create --yes --quiet --offline --no-rc --no-pyc \
      --root-prefix /context/root --prefix /opt/env --file /context/conda/packages.txt \
 && /opt/env/bin/pip install --no-index --no-cache-dir --no-compile --no-deps --require-hashes \
      --find-links /context/wheels --requirement /context/requirements.txt \
 && /opt/env/bin/python -c "import ai_edge_litert.compiled_model, ai_edge_litert.interpreter" \
 && rm -rf /context /opt/env/include

FROM ${BASE}
COPY --from=install /opt/env /opt/env
ENV PATH=/opt/env/bin:/usr/local/bin:/usr/bin:/bin
