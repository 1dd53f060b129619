import os

os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    GRADIO_ANALYTICS_ENABLED="False",
    WANDB_MODE="disabled",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    SE_AVOID_STATS="true",
    SE_OFFLINE="true",
    # AgentEnv's local teardown runs `docker` even when nothing used it.
    DOCKER_HOST="unix:///nonexistent/episode-broker-tests.sock",
)
