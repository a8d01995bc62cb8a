# From the repository's root: docker build -f docker/Dockerfile --build-arg EXTRAS="--extra serve --extra vision" .
FROM python:3.14-slim AS build
ARG EXTRAS="--extra serve"
RUN pip install --no-cache-dir uv
WORKDIR /source
COPY pyproject.toml uv.lock README.md LICENSE ./
COPY schemas schemas
COPY milvus_phh milvus_phh
RUN UV_PROJECT_ENVIRONMENT=/opt/milvus-phh uv sync --locked --no-dev --no-editable --no-cache --compile-bytecode $EXTRAS

FROM python:3.14-slim
COPY --from=build /opt/milvus-phh /opt/milvus-phh
RUN useradd --uid 10001 --create-home --home-dir /data phh
ENV PATH=/opt/milvus-phh/bin:$PATH
USER 10001
WORKDIR /data
ENTRYPOINT ["milvus-phh"]
CMD ["--help"]
