# Serves the highest SavedModel version of any export:
#
#   EXPORT=$PWD/exports/en-de docker compose -f exports/tf_serving/compose.yaml up
services:
  model:
    image: tensorflow/serving:2.20.0
    command:
      - --model_config_file=/config/models.config
      # Together, these two batch only a version that contains batching_params.pbtxt. Never pass the first alone.
      - --enable_batching=true
      - --enable_per_model_batching_parameters=true
      - --xla_cpu_compilation_enabled=true # only a static-shape export uses it
    ports: # the server has no authentication, so it listens only on the loopback interface
      - 127.0.0.1:8500:8500 # gRPC
      - 127.0.0.1:8501:8501 # REST
    volumes:
      - ${EXPORT:?set EXPORT to the absolute path of the export directory}/saved_model:/models/model:ro
      - .:/config:ro
