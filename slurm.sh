#!/usr/bin/env bash
# Several nodes under Slurm. Submit from the checkout: sbatch slurm.sh train_mlm.py [flags]
# Before its time is up, the run saves and the job is queued again, which resumes it. A job that is
# cancelled or preempted saves too, and only Slurm decides whether that one comes back.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0 # all of it, which --exclusive alone does not grant
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@180
#SBATCH --open-mode=append
set -uo pipefail
script=${1:?name a script, such as train_mlm.py}
shift
# A requeued job keeps its id. An --output_dir among the flags comes later, and wins.
config=()
[[ ${1:-} == *.json ]] && config=("$1") && shift
case " $* " in *" --save"[\ =]*) output=() ;; *) output=(--output_dir "runs/$SLURM_JOB_ID") ;; esac

# Any signal makes torchrun kill its ranks soon after, so it ignores USR1 and they get it directly.
# They ignore it too until they train, so it is repeated.
on_each_node() {
  trap '' USR1
  "$@" &
  local torchrun=$! stop=false
  trap 'stop=true' USR1
  trap 'kill -TERM $torchrun' TERM
  while kill -0 $torchrun 2>/dev/null; do
    $stop && pkill -USR1 -P $torchrun
    sleep 1
  done
  wait $torchrun
}
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=3600 # after TERM, in place of 30 s; Slurm has its own limit

out_of_time=false ended=false # scancel's signals reach the steps, and not this shell
trap 'out_of_time=true; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
trap 'ended=true; scancel --signal=TERM "$SLURM_JOB_ID"' TERM
srun bash -c "$(declare -f on_each_node); on_each_node \"\$@\"" node \
  "${PYTHON:-.venv/bin/python}" -m torch.distributed.run \
  --nnodes="$SLURM_JOB_NUM_NODES" --nproc_per_node="${RANKS_PER_NODE:-gpu}" --rdzv_backend=c10d \
  --rdzv_id="$SLURM_JOB_ID" --rdzv_endpoint="$SLURMD_NODENAME:${PORT:-29500}" \
  -- "$script" "${config[@]}" "${output[@]}" "$@" &
step=$!
while kill -0 $step 2>/dev/null; do wait $step; done # a signal ends a wait
wait $step
status=$?
if $out_of_time && ! $ended && ((status)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit $status
