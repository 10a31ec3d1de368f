version: "2"
run:
  build-tags: [lab]
  timeout: 10m
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - errorlint
    - gocritic
    - intrange
    - lll
    - misspell
    - nilerr
    - nolintlint
    - revive
    - unconvert
    - usestdlibvars
    - wastedassign
  settings:
    depguard:
      # Imports run one way: each layer lists what it may import of this module. Tests may import what they like.
      rules:
        # The bottom.
        bottom:
          list-mode: lax
          files:
            - "${base-path}/qos/**"
            - "!$test"
          deny:
            - pkg: github.com/rdmaconn/rdmaconn
              desc: imports run down the diagram in docs/architecture.md
          allow:
            - github.com/rdmaconn/rdmaconn/internal/base
        # Plumbing knows nothing of RDMA.
        base:
          list-mode: lax
          files:
            - "${base-path}/internal/base/**"
            - "!$test"
          deny:
            - pkg: github.com/rdmaconn/rdmaconn
              desc: imports run down the diagram in docs/architecture.md
          allow:
            - github.com/rdmaconn/rdmaconn/internal/base
        # Codecs know only each other and qos.
        wire:
          list-mode: lax
          files:
            - "${base-path}/internal/wire/**"
            - "!$test"
          deny:
            - pkg: github.com/rdmaconn/rdmaconn
              desc: imports run down the diagram in docs/architecture.md
          allow:
            - github.com/rdmaconn/rdmaconn/internal/wire
            - github.com/rdmaconn/rdmaconn/qos
        # What a program sees of an interconnect.
        provider:
          list-mode: lax
          files:
            - "${base-path}/provider/*.go"
            - "!$test"
          deny:
            - pkg: github.com/rdmaconn/rdmaconn
              desc: imports run down the diagram in docs/architecture.md
          allow:
            - github.com/rdmaconn/rdmaconn/internal/base
            - github.com/rdmaconn/rdmaconn/qos
        # The contract knows neither side of it.
        verbs:
          list-mode: lax
          files:
            - "${base-path}/internal/verbs/**"
            - "!$test"
          deny:
            - pkg: github.com/rdmaconn/rdmaconn
              desc: imports run down the diagram in docs/architecture.md
          allow:
            - github.com/rdmaconn/rdmaconn/internal/verbs
            - github.com/rdmaconn/rdmaconn/internal/base
            - github.com/rdmaconn/rdmaconn/provider$
            - github.com/rdmaconn/rdmaconn/qos
        # What the system knows of paths.
        topology:
          list-mode: lax
          files:
            - "${base-path}/internal/topology/**"
            - "!$test"
          deny:
            - pkg: github.com/rdmaconn/rdmaconn
              desc: imports run down the diagram in docs/architecture.md
          allow:
            - github.com/rdmaconn/rdmaconn/internal/topology
            - github.com/rdmaconn/rdmaconn/internal/wire
            - github.com/rdmaconn/rdmaconn/internal/verbs
            - github.com/rdmaconn/rdmaconn/internal/base
            - github.com/rdmaconn/rdmaconn/provider$
            - github.com/rdmaconn/rdmaconn/qos
        # The engines that do no I/O.
        engines:
          list-mode: lax
          files:
            - "${base-path}/internal/backend/softib/rc/**"
            - "${base-path}/internal/backend/softib/cm/**"
            - "${base-path}/internal/backend/softmem/**"
            - "!$test"
          deny:
            - pkg: github.com/rdmaconn/rdmaconn
              desc: imports run down the diagram in docs/architecture.md
          allow:
            - github.com/rdmaconn/rdmaconn/internal/backend/softmem
            - github.com/rdmaconn/rdmaconn/internal/wire
            - github.com/rdmaconn/rdmaconn/internal/verbs
            - github.com/rdmaconn/rdmaconn/internal/base
            - github.com/rdmaconn/rdmaconn/provider$
            - github.com/rdmaconn/rdmaconn/qos
        # Back ends and providers know nothing that is built on the contract.
        backend:
          list-mode: lax
          files:
            - "${base-path}/internal/backend/**"
            - "${base-path}/provider/*/**"
            - "!$test"
          deny:
            - pkg: github.com/rdmaconn/rdmaconn
              desc: imports run down the diagram in docs/architecture.md
          allow:
            - github.com/rdmaconn/rdmaconn/internal/backend
            - github.com/rdmaconn/rdmaconn/internal/topology
            - github.com/rdmaconn/rdmaconn/internal/wire
            - github.com/rdmaconn/rdmaconn/internal/verbs
            - github.com/rdmaconn/rdmaconn/internal/base
            - github.com/rdmaconn/rdmaconn/provider$
            - github.com/rdmaconn/rdmaconn/qos
        # Protocols know the contract, and no back end.
        protocol:
          list-mode: lax
          files:
            - "${base-path}/internal/protocol/**"
            - "!$test"
          deny:
            - pkg: github.com/rdmaconn/rdmaconn
              desc: imports run down the diagram in docs/architecture.md
          allow:
            - github.com/rdmaconn/rdmaconn/internal/protocol/closing
            - github.com/rdmaconn/rdmaconn/internal/protocol/multipath
            - github.com/rdmaconn/rdmaconn/internal/protocol/rawconn
            - github.com/rdmaconn/rdmaconn/internal/protocol/stream
            - github.com/rdmaconn/rdmaconn/internal/protocol/endpoint
            - github.com/rdmaconn/rdmaconn/internal/verbs
            - github.com/rdmaconn/rdmaconn/internal/base
            - github.com/rdmaconn/rdmaconn/provider$
            - github.com/rdmaconn/rdmaconn/qos
        # Dialing is given its providers, and names none.
        dial:
          list-mode: lax
          files:
            - "${base-path}/internal/dial/**"
            - "!$test"
          deny:
            - pkg: github.com/rdmaconn/rdmaconn
              desc: imports run down the diagram in docs/architecture.md
          allow:
            - github.com/rdmaconn/rdmaconn/internal/protocol
            - github.com/rdmaconn/rdmaconn/internal/verbs
            - github.com/rdmaconn/rdmaconn/internal/base
            - github.com/rdmaconn/rdmaconn/provider$
            - github.com/rdmaconn/rdmaconn/qos
        # So is listening, which also follows the addresses of the host.
        listen:
          list-mode: lax
          files:
            - "${base-path}/internal/listen/**"
            - "!$test"
          deny:
            - pkg: github.com/rdmaconn/rdmaconn
              desc: imports run down the diagram in docs/architecture.md
          allow:
            - github.com/rdmaconn/rdmaconn/internal/dial
            - github.com/rdmaconn/rdmaconn/internal/protocol
            - github.com/rdmaconn/rdmaconn/internal/topology/netinfo
            - github.com/rdmaconn/rdmaconn/internal/verbs
            - github.com/rdmaconn/rdmaconn/internal/base
            - github.com/rdmaconn/rdmaconn/provider$
            - github.com/rdmaconn/rdmaconn/qos
        # conn names the providers, and never imports pathsel.
        conn:
          list-mode: lax
          files:
            - "${base-path}/conn/*.go"
            - "!$test"
          deny:
            - pkg: github.com/rdmaconn/rdmaconn
              desc: imports run down the diagram in docs/architecture.md
          allow:
            - github.com/rdmaconn/rdmaconn/internal/dial
            - github.com/rdmaconn/rdmaconn/internal/listen
            - github.com/rdmaconn/rdmaconn/internal/protocol
            - github.com/rdmaconn/rdmaconn/internal/verbs
            - github.com/rdmaconn/rdmaconn/internal/base
            - github.com/rdmaconn/rdmaconn/provider
            - github.com/rdmaconn/rdmaconn/qos
        # The debug page shows what conn lists.
        debugpage:
          list-mode: lax
          files:
            - "${base-path}/conn/debugpage/**"
            - "!$test"
          deny:
            - pkg: github.com/rdmaconn/rdmaconn
              desc: imports run down the diagram in docs/architecture.md
          allow:
            - github.com/rdmaconn/rdmaconn/conn$
            - github.com/rdmaconn/rdmaconn/internal/verbs$
            - github.com/rdmaconn/rdmaconn/provider$
        # Choosing paths is built on conn.
        pathsel:
          list-mode: lax
          files:
            - "${base-path}/pathsel/**"
            - "!$test"
          deny:
            - pkg: github.com/rdmaconn/rdmaconn
              desc: imports run down the diagram in docs/architecture.md
          allow:
            - github.com/rdmaconn/rdmaconn/conn
            - github.com/rdmaconn/rdmaconn/internal/dial
            - github.com/rdmaconn/rdmaconn/internal/protocol/probe
            - github.com/rdmaconn/rdmaconn/internal/topology/netinfo
            - github.com/rdmaconn/rdmaconn/internal/verbs
            - github.com/rdmaconn/rdmaconn/internal/base
            - github.com/rdmaconn/rdmaconn/provider$
            - github.com/rdmaconn/rdmaconn/qos
        # Transfers are built on dialing, listening and choosing paths.
        transfer:
          list-mode: lax
          files:
            - "${base-path}/transfer/**"
            - "!$test"
          deny:
            - pkg: github.com/rdmaconn/rdmaconn
              desc: imports run down the diagram in docs/architecture.md
          allow:
            - github.com/rdmaconn/rdmaconn/conn$
            - github.com/rdmaconn/rdmaconn/pathsel
            - github.com/rdmaconn/rdmaconn/internal/dial
            - github.com/rdmaconn/rdmaconn/internal/listen
            - github.com/rdmaconn/rdmaconn/internal/protocol
            - github.com/rdmaconn/rdmaconn/internal/verbs
            - github.com/rdmaconn/rdmaconn/internal/base
            - github.com/rdmaconn/rdmaconn/provider$
            - github.com/rdmaconn/rdmaconn/qos
        # Examples use only what other programs can.
        examples:
          list-mode: lax
          files:
            - "${base-path}/examples/**"
            # This is a benchmark, in the only module that depends on gRPC.
            - "!${base-path}/examples/grpc/internal/grpccalls/**"
            - "!$test"
          deny:
            - pkg: github.com/rdmaconn/rdmaconn
              desc: imports run down the diagram in docs/architecture.md
          allow:
            - github.com/rdmaconn/rdmaconn/conn
            - github.com/rdmaconn/rdmaconn/pathsel
            - github.com/rdmaconn/rdmaconn/provider
            - github.com/rdmaconn/rdmaconn/qos
            - github.com/rdmaconn/rdmaconn/transfer
        # Test support stays out of the command too.
        command:
          files:
            - "${base-path}/cmd/**"
            - "${base-path}/internal/command/**"
            - "!$test"
          deny:
            - pkg: github.com/rdmaconn/rdmaconn/internal/test
    errorlint:
      # io.EOF and a few others are promised bare, and compared by identity.
      comparison: false
    gocritic:
      enabled-checks: [initClause]
    lll:
      line-length: 120
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
    rules:
      # Tables of cases read best with one case on a line.
      - path: _test\.go
        linters: [lll]
      # Examples use log.Fatal as the standard library's do.
      - path: example.*_test\.go
        text: exitAfterDefer
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/rdmaconn/rdmaconn]
