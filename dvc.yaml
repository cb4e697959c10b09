# Generated, and the same in every edgekiln project. Edit params.yaml, not this file.
#
# `configure` resolves params.yaml into one small job file for each stage, so a stage reruns only when its own settings
# change. A job file also holds the hashes of the code and the toolchains that the stage runs, which is how it depends
# on them. Names stay out of the commands, which a shell runs: `edgekiln run` reads them from DVC_STAGE.

# These sections may be left out of params.yaml.
vars:
  - coreml: {}
  - cut: {}
  - hailo: {}
  - litert: {}
  - openvino: {}
  - quantize: {}
  - export: {}

stages:
  # The folders that `guard` looks into.
  folders:
    cmd: edgekiln run guard
    outs:
      - artifacts/.guarded
      - build/coreml/.guarded
      - build/exports/.guarded
      - build/hailo/.guarded
      - build/litert/.guarded
      - build/openvino/.guarded
      - build/quantize/.guarded

  # It runs when an output folder holds a file that no stage wrote, and moves that to set-aside/.
  guard:
    cmd: edgekiln run guard
    deps: [artifacts/.guarded]
    outs:
      - build/.guarded
      - .edgekiln/watch/artifacts.link: {cache: false, persist: true}
      - .edgekiln/watch/build.link/config: {cache: false, persist: true}
      - .edgekiln/watch/build.link/coreml: {cache: false, persist: true}
      - .edgekiln/watch/build.link/exports: {cache: false, persist: true}
      - .edgekiln/watch/build.link/hailo: {cache: false, persist: true}
      - .edgekiln/watch/build.link/litert: {cache: false, persist: true}
      - .edgekiln/watch/build.link/models: {cache: false, persist: true}
      - .edgekiln/watch/build.link/openvino: {cache: false, persist: true}
      - .edgekiln/watch/build.link/quantize: {cache: false, persist: true}
      - .edgekiln/watch/build.link/results: {cache: false, persist: true}

  configure:
    cmd: edgekiln run configure
    deps: [build/.guarded, docker, stages]
    params:
      - params.yaml:
    outs: [build/config, build/results/_index.json]

  plan:
    foreach: ${models}
    do:
      cmd: edgekiln run plan
      deps:
        - build/config/plan/${key}.json
        - data
      outs:
        - build/models/${key}/plan
        - build/models/${key}/private.json

  prepare:
    foreach: ${models}
    do:
      cmd: edgekiln run prepare
      deps:
        - build/config/prepare/${key}.json
        - build/models/${key}/plan/source.json
      outs:
        - build/models/${key}/graph

  check-float:
    foreach: ${models}
    do:
      cmd: edgekiln run check-float
      deps:
        - build/config/check-float/${key}.json
        - build/models/${key}/graph
        - build/models/${key}/plan/holdout.json
        - build/models/${key}/plan/masks.bin
      outs:
        - build/models/${key}/checked

  calibrate:
    foreach: ${models}
    do:
      cmd: edgekiln run calibrate
      deps:
        - build/config/calibrate/${key}.json
        - build/models/${key}/graph
        - build/models/${key}/plan/calibration.json
        - build/models/${key}/checked
      outs:
        - build/models/${key}/statistics

  coreml:
    foreach: ${coreml}
    do:
      cmd: edgekiln run coreml
      deps:
        - build/config/coreml/${key}.json
        - build/models/${item.model}/graph
        - build/models/${item.model}/plan/calibration.json
        - build/models/${item.model}/plan/files/${key}.json
        - build/models/${item.model}/checked
      outs:
        - artifacts/${key}
        - build/coreml/${key}

  evaluate-coreml:
    foreach: ${coreml}
    do:
      cmd: edgekiln run evaluate-coreml
      deps:
        - build/config/evaluate-coreml/${key}.json
        - artifacts/${key}
        - build/models/${item.model}/graph
        - build/models/${item.model}/plan/holdout.json
        - build/models/${item.model}/plan/masks.bin
      outs:
        - build/results/${key}
      metrics:
        - metrics/${key}.json: {cache: false}
      plots:
        - plots/${key}/outputs.json: {cache: false, template: stages/report/bars.vega.json, x: sqnr_db, y: output}
        - plots/${key}/classes.json: {cache: false, template: stages/report/bars.vega.json, x: ap, y: class}

  cut:
    foreach: ${cut}
    do:
      cmd: edgekiln run cut
      deps:
        - build/config/cut/${key}.json
        - build/models/${item.model}/graph
      outs:
        - artifacts/${key}
        - build/results/${key}
      metrics:
        - metrics/${key}.json: {cache: false}

  hailo-parse:
    foreach: ${hailo}
    do:
      cmd: edgekiln run hailo-parse
      deps:
        - build/config/hailo-parse/${key}.json
        - build/models/${item.model}/graph
      outs:
        - build/hailo/${key}/parse

  hailo-optimize:
    foreach: ${hailo}
    do:
      cmd: edgekiln run hailo-optimize
      deps:
        - build/config/hailo-optimize/${key}.json
        - build/hailo/${key}/parse
        - build/models/${item.model}/graph
        - build/models/${item.model}/plan/calibration.json
        - build/models/${item.model}/plan/files/${key}.json
        - build/models/${item.model}/checked
      outs:
        - build/hailo/${key}/optimize

  hailo-compile:
    foreach: ${hailo}
    do:
      cmd: edgekiln run hailo-compile
      deps:
        - build/config/hailo-compile/${key}.json
        - build/hailo/${key}/parse
        - build/hailo/${key}/optimize
        - build/models/${item.model}/graph
        - build/models/${item.model}/plan/calibration.json
      outs:
        - artifacts/${key}

  evaluate-hailo:
    foreach: ${hailo}
    do:
      cmd: edgekiln run evaluate-hailo
      deps:
        - build/config/evaluate-hailo/${key}.json
        - artifacts/${key}
        - build/hailo/${key}/optimize
        - build/models/${item.model}/graph
        - build/models/${item.model}/plan/holdout.json
        - build/models/${item.model}/plan/masks.bin
      outs:
        - build/results/${key}
      metrics:
        - metrics/${key}.json: {cache: false}
      plots:
        - plots/${key}/outputs.json: {cache: false, template: stages/report/bars.vega.json, x: sqnr_db, y: output}
        - plots/${key}/classes.json: {cache: false, template: stages/report/bars.vega.json, x: ap, y: class}

  litert:
    foreach: ${litert}
    do:
      cmd: edgekiln run litert
      deps:
        - build/config/litert/${key}.json
        - build/models/${item.model}/graph
        - build/models/${item.model}/statistics
        - build/models/${item.model}/plan/calibration.json
        - build/models/${item.model}/plan/files/${key}.json
      outs:
        - artifacts/${key}
        - build/litert/${key}

  evaluate-litert:
    foreach: ${litert}
    do:
      cmd: edgekiln run evaluate-litert
      deps:
        - build/config/evaluate-litert/${key}.json
        - artifacts/${key}
        - build/models/${item.model}/graph
        - build/models/${item.model}/plan/holdout.json
        - build/models/${item.model}/plan/masks.bin
      outs:
        - build/results/${key}
      metrics:
        - metrics/${key}.json: {cache: false}
      plots:
        - plots/${key}/outputs.json: {cache: false, template: stages/report/bars.vega.json, x: sqnr_db, y: output}
        - plots/${key}/classes.json: {cache: false, template: stages/report/bars.vega.json, x: ap, y: class}

  benchmark-litert:
    foreach: ${litert}
    do:
      cmd: edgekiln run benchmark-litert
      deps:
        - build/config/benchmark-litert/${key}.json
        - artifacts/${key}
        - build/litert/${key}
      metrics:
        - metrics/${key}.speed.json: {cache: false}

  openvino:
    foreach: ${openvino}
    do:
      cmd: edgekiln run openvino
      deps:
        - build/config/openvino/${key}.json
        - build/models/${item.model}/graph
        - build/models/${item.model}/statistics
        - build/models/${item.model}/plan/calibration.json
      outs:
        - artifacts/${key}
        - build/openvino/${key}

  evaluate-openvino:
    foreach: ${openvino}
    do:
      cmd: edgekiln run evaluate-openvino
      deps:
        - build/config/evaluate-openvino/${key}.json
        - artifacts/${key}
        - build/models/${item.model}/graph
        - build/models/${item.model}/plan/holdout.json
        - build/models/${item.model}/plan/masks.bin
      outs:
        - build/results/${key}
      metrics:
        - metrics/${key}.json: {cache: false}
      plots:
        - plots/${key}/outputs.json: {cache: false, template: stages/report/bars.vega.json, x: sqnr_db, y: output}
        - plots/${key}/classes.json: {cache: false, template: stages/report/bars.vega.json, x: ap, y: class}

  benchmark-openvino:
    foreach: ${openvino}
    do:
      cmd: edgekiln run benchmark-openvino
      deps:
        - build/config/benchmark-openvino/${key}.json
        - artifacts/${key}
        - build/openvino/${key}
      metrics:
        - metrics/${key}.speed.json: {cache: false}

  quantize:
    foreach: ${quantize}
    do:
      cmd: edgekiln run quantize
      deps:
        - build/config/quantize/${key}.json
        - build/models/${item.model}/graph
        - build/models/${item.model}/statistics
        - build/models/${item.model}/plan/calibration.json
        - build/models/${item.model}/plan/files/${key}.json
      outs:
        - artifacts/${key}
        - build/quantize/${key}

  evaluate:
    foreach: ${quantize}
    do:
      cmd: edgekiln run evaluate
      deps:
        - build/config/evaluate/${key}.json
        - artifacts/${key}
        - build/models/${item.model}/graph
        - build/models/${item.model}/plan/holdout.json
        - build/models/${item.model}/plan/masks.bin
      outs:
        - build/results/${key}
      metrics:
        - metrics/${key}.json: {cache: false}
      plots:
        - plots/${key}/outputs.json: {cache: false, template: stages/report/bars.vega.json, x: sqnr_db, y: output}
        - plots/${key}/classes.json: {cache: false, template: stages/report/bars.vega.json, x: ap, y: class}

  benchmark:
    foreach: ${quantize}
    do:
      cmd: edgekiln run benchmark
      deps:
        - build/config/benchmark/${key}.json
        - artifacts/${key}
        - build/quantize/${key}
        - build/models/${item.model}/graph
      metrics:
        - metrics/${key}.speed.json: {cache: false}

  export-folder:
    foreach: ${export}
    do:
      cmd: edgekiln run export-folder
      deps:
        - build/config/export-folder/${key}.json
        - artifacts/${key}
        - metrics
        - build/models
      outs:
        - build/exports/${key}

  report:
    cmd: edgekiln run report
    deps:
      - build/config/report.json
      - build/results
      - metrics
      - .edgekiln/watch/bytes.link
    outs:
      - report/index.html
      - report/shared.html
