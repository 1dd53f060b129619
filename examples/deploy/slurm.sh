#!/usr/bin/env bash
# From a checkout of NeMo RL:
#   sbatch slurm.sh BUNDLE REWARD [OVERRIDE...]
# Trains on the first node, beside a broker, with a worker on every node. Each OVERRIDE goes to NeMo RL.
# Every node must see BUNDLE's folder, and have episode-broker on its PATH.
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
# All of each node's cores, and all of its memory, which --exclusive alone does not give.
#SBATCH --exclusive
#SBATCH --mem=0
set -euo pipefail
set -m # each part gets a process group, so that one signal reaches all of it

bundle=$1
reward=$2
shift 2
port=${BROKER_PORT:-7400}
broker=$SLURMD_NODENAME:$port
gym=3rdparty/Gym-workspace/Gym
server=episodes_$SLURM_JOB_ID                      # jobs may share the checkout
state=${TMPDIR:-/tmp}/episode-broker-$SLURM_JOB_ID # on each node's own disk

# The facade reads its token from a file, since Ray and Gym start it.
token=$(mktemp)
openssl rand -hex 32 >"$token"
EPISODE_BROKER_WORKER_TOKEN=$(openssl rand -hex 32)
export EPISODE_BROKER_WORKER_TOKEN

# Starts a command again whenever it ends, until SIGINT, or until it has ended within a minute five times in a row.
keep_running() {
  trap 'exit 0' INT
  local short_runs=0 began
  while ((short_runs < 5)); do
    began=$SECONDS
    "$@" || true
    short_runs=$((SECONDS - began < 60 ? short_runs + 1 : 0))
    sleep 1
  done
  echo "error: \`$1 $2\` keeps ending. Its own error is above." >&2
  return 1
}

train() {
  until episode-broker status --broker "$broker" --token-file "$token" &>/dev/null; do
    sleep 1
  done
  gym-facade export "$bundle" "$gym" --name "$server" --broker "$broker" --token-file "$token" # waits for a worker
  uv run python examples/nemo_gym/run_grpo_nemo_gym.py --config "$gym/resources_servers/$server/nemo_rl.yaml" "$@"
}

# SIGINT, since SIGTERM would leave the episodes to a next broker. The workers go last, having torn theirs down.
stop() {
  for part in "$broker_part" "$workers_part"; do
    kill -INT -- "-$part" 2>/dev/null || true
    wait "$part" || true
  done
  kill -- "-$training_part" 2>/dev/null || true
  rm -f "$token"
}

# The workers are a step of their own, so they and their episodes outlive a broker.
keep_running episode-broker serve "$bundle" --reward "$reward" --hand-over --workers 0 \
  --listen "${LISTEN_HOST:-0.0.0.0}:$port" --token-file "$token" --state-dir "$state" &
broker_part=$!
srun --overlap --ntasks-per-node=1 --ntasks="$SLURM_JOB_NUM_NODES" --gres=none --kill-on-bad-exit=0 --disable-status \
  bash -c "$(declare -f keep_running); keep_running \"\$@\"" bash \
  episode-broker worker --broker "$broker" --slots 16 --state-dir "$state" &
workers_part=$!
train "$@" &
training_part=$!
trap stop EXIT

# The job ends with the first part that does, so its GPUs never wait for a broker or for workers that have given up.
wait -n
