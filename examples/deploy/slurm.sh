#!/usr/bin/env bash
# sbatch slurm.sh BUNDLE REWARD COMMAND...
# Runs COMMAND beside a broker, with a worker and a facade on every node. Every node must see BUNDLE's folder.
#SBATCH --nodes=4
#SBATCH --exclusive
set -euo pipefail

bundle=$1 reward=$2
shift 2
port=${BROKER_PORT:-7400} facade_port=${FACADE_PORT:-7401}
broker=$SLURMD_NODENAME:$port
state=${TMPDIR:-/tmp}/episode-broker-$SLURM_JOB_ID # on each node's own disk
on_every_node=(srun --overlap --ntasks-per-node=1 --ntasks="$SLURM_JOB_NUM_NODES" --gres=none)

EPISODE_BROKER_TOKEN=$(openssl rand -hex 32)
EPISODE_BROKER_WORKER_TOKEN=$(openssl rand -hex 32)
export EPISODE_BROKER_TOKEN EPISODE_BROKER_WORKER_TOKEN
trap 'kill $(jobs -p) || true; wait' EXIT

episode-broker serve "$bundle" --reward "$reward" --workers 0 --listen "${LISTEN_HOST:-0.0.0.0}:$port" --state-dir "$state" &
"${on_every_node[@]}" episode-broker worker --broker "$broker" --slots 16 --state-dir "$state" &
"${on_every_node[@]}" gym-facade serve --broker "$broker" --port "$facade_port" &
"${on_every_node[@]}" curl --fail --silent --noproxy '*' --output /dev/null --retry 120 --retry-delay 1 \
  --retry-all-errors "http://127.0.0.1:$facade_port/ready"

# On every node, Gym's resources server is now http://127.0.0.1:$facade_port.
"$@"
