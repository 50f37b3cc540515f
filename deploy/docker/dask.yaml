# Scheduler, workers and driver accept only peers that hold the key in this one file.
distributed:
  comm:
    require-encryption: true
    tls:
      ca-file: /run/secrets/dask/tls.pem
      scheduler: {cert: /run/secrets/dask/tls.pem}
      worker: {cert: /run/secrets/dask/tls.pem}
      client: {cert: /run/secrets/dask/tls.pem}
  scheduler:
    http:
      # The dashboard asks for no credentials, so it serves no logs or error messages.
      routes: [distributed.http.health, distributed.http.statics]
  diagnostics:
    erred-tasks: {max-history: 0}
  worker:
    profile: {enabled: false}
    memory: {pause: false}
  nanny:
    pre-spawn-environ: {MALLOC_TRIM_THRESHOLD_: null}
