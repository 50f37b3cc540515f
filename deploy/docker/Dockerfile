# From the top of the repository: docker build -f deploy/docker/Dockerfile -t distlbp .
FROM python:3.12-slim
COPY . /src
RUN pip install --no-cache-dir "/src[s3]"
COPY deploy/docker/dask.yaml /etc/dask/dask.yaml

# Any user id can run the image: compiled kernels and other caches go to /tmp.
ENV HOME=/tmp USER=distlbp
USER 1000:1000
WORKDIR /data
CMD ["distlbp", "--help"]
