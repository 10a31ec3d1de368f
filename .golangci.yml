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
    - misspell
    - nilerr
    - nolintlint
    - revive
    - unconvert
    - usestdlibvars
    - wastedassign
  settings:
    depguard:
      # Imports run one way. Tests may import what they like.
      rules:
        # The bottom.
        qos:
          list-mode: strict
          files:
            - "${base-path}/qos/**"
            - "!$test"
          allow:
            - $gostd
        # Codecs know only each other and qos.
        codecs:
          list-mode: strict
          files:
            - "${base-path}/internal/wire/**"
            - "!${base-path}/internal/wire/dissect/**"
            - "!$test"
          allow:
            - $gostd
            - github.com/rdmaconn/rdmaconn/internal/wire
            - github.com/rdmaconn/rdmaconn/qos
        # The contract and the engines know no back end.
        contract:
          list-mode: strict
          files:
            - "${base-path}/internal/verbs/**"
            - "${base-path}/internal/backend/softmem/**"
            - "${base-path}/internal/backend/softib/rc/**"
            - "${base-path}/internal/backend/softib/cm/**"
            - "!$test"
          allow:
            - $gostd
            - github.com/rdmaconn/rdmaconn/internal/base/agenda
            - github.com/rdmaconn/rdmaconn/internal/base/errkind
            - github.com/rdmaconn/rdmaconn/internal/verbs
            - github.com/rdmaconn/rdmaconn/internal/backend/softmem
            - github.com/rdmaconn/rdmaconn/internal/wire
            - github.com/rdmaconn/rdmaconn/provider$
            - github.com/rdmaconn/rdmaconn/qos
        # Back ends know nothing that is built on them.
        back-ends:
          files:
            - "${base-path}/provider/**"
            - "${base-path}/internal/topology/netinfo/**"
            - "${base-path}/internal/backend/rdmacore/**"
            - "${base-path}/internal/topology/sa/**"
            - "${base-path}/internal/backend/softib/**"
            - "${base-path}/internal/backend/softiwarp/**"
            - "${base-path}/internal/backend/softib/udplink/**"
            - "!$test"
          deny:
            - pkg: github.com/rdmaconn/rdmaconn/conn
            - pkg: github.com/rdmaconn/rdmaconn/internal/protocol/datagram
            - pkg: github.com/rdmaconn/rdmaconn/internal/protocol/multipath
            - pkg: github.com/rdmaconn/rdmaconn/internal/protocol/stream
        # Streams ask for capabilities, and name no back end.
        streams:
          files:
            - "${base-path}/internal/protocol/stream/**"
            - "${base-path}/internal/protocol/multipath/**"
            - "!$test"
          deny:
            - pkg: github.com/rdmaconn/rdmaconn/conn
            - pkg: github.com/rdmaconn/rdmaconn/internal/backend/softib/cm
            - pkg: github.com/rdmaconn/rdmaconn/internal/protocol/datagram
            - pkg: github.com/rdmaconn/rdmaconn/internal/backend/softib/rc$
            - pkg: github.com/rdmaconn/rdmaconn/internal/backend/rdmacore
            - pkg: github.com/rdmaconn/rdmaconn/internal/backend/softib
            - pkg: github.com/rdmaconn/rdmaconn/internal/backend/softiwarp
            - pkg: github.com/rdmaconn/rdmaconn/provider/
        # Datagrams use the contract, and a stream for connected mode.
        datagram:
          list-mode: strict
          files:
            - "${base-path}/internal/protocol/datagram/**"
            - "!$test"
          allow:
            - $gostd
            - github.com/rdmaconn/rdmaconn/internal/verbs/progress
            - github.com/rdmaconn/rdmaconn/internal/protocol/stream
            - github.com/rdmaconn/rdmaconn/internal/verbs
        # One stream knows nothing of several.
        stream:
          files:
            - "${base-path}/internal/protocol/stream/**"
            - "!$test"
          deny:
            - pkg: github.com/rdmaconn/rdmaconn/internal/protocol/multipath
        # Choosing paths is optional.
        library:
          files:
            - "$all"
            - "!${base-path}/cmd/**"
            - "!${base-path}/examples/**"
            - "!${base-path}/internal/command/doctor/**"
            - "!${base-path}/pathsel/**"
            - "!$test"
          deny:
            - pkg: github.com/rdmaconn/rdmaconn/cmd
            - pkg: github.com/rdmaconn/rdmaconn/pathsel
        # Test support stays out of programs.
        product:
          files:
            - "$all"
            - "!${base-path}/internal/test/conformance/**"
            - "!${base-path}/internal/test/conntest/**"
            - "!${base-path}/internal/test/lab/**"
            - "!$test"
          deny:
            - pkg: github.com/rdmaconn/rdmaconn/internal/test/conformance
            - pkg: github.com/rdmaconn/rdmaconn/internal/test/conntest
            - pkg: github.com/rdmaconn/rdmaconn/internal/test/lab
    errorlint:
      # io.EOF and a few others are promised bare, and compared by identity.
      comparison: false
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
    rules:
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
