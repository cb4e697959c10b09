# edgekiln builds this with no network, from this folder plus wheels/, which it downloads from the lock.
ARG BASE=python:3.11.16-slim-bookworm@sha256:528257d48c1da0dcecc2e725d1ae34498d60c965f1241e39cd6a85a8859bdf84

# The wheels stay behind in a layer. A second stage would drop them, but copying to it doubles the time of the build.
FROM ${BASE}
ENV PATH=/opt/env/bin:/usr/local/bin:/usr/bin:/bin
COPY . /context
# Of SymPy, the import compiles only the modules that are used.
RUN python3 -m venv /opt/env \
 && /opt/env/bin/pip install --no-index --no-cache-dir --no-compile --no-deps --require-hashes \
      --find-links /context/wheels --requirement /context/requirements.txt \
 && /opt/env/bin/python -m compileall -q -j 0 -x '/(tests?|sympy|pip|setuptools)/' /opt/env/lib \
 && /opt/env/bin/python -c "import sympy" \
 && rm -rf /context
