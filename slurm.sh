#!/usr/bin/env bash
# Several nodes under Slurm. Submit from the checkout: sbatch slurm.sh train_mlm.py [flags]
# When preempted or out of time, the run saves and the job is queued again, which resumes it.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --signal=B:TERM@180
#SBATCH --open-mode=append
set -uo pipefail
script=${1:?name a script, such as train_mlm.py}
shift
# A requeued job keeps its id. An --output_dir among the flags comes later, and wins.
config=()
[[ ${1:-} == *.json ]] && config=("$1") && shift
case " $* " in *" --save"[\ =]*) output=() ;; *) output=(--output_dir "runs/$SLURM_JOB_ID") ;; esac

signalled=false
trap 'signalled=true; scancel --signal=TERM "$SLURM_JOB_ID"' TERM # reaches the steps, not this shell
srun "${PYTHON:-.venv/bin/python}" -m torch.distributed.run \
  --nnodes="$SLURM_JOB_NUM_NODES" --nproc_per_node="${RANKS_PER_NODE:-gpu}" --rdzv_backend=c10d \
  --rdzv_id="$SLURM_JOB_ID" --rdzv_endpoint="$SLURMD_NODENAME:${PORT:-29500}" \
  -- "$script" "${config[@]}" "${output[@]}" "$@" &
wait $!
status=$?
if $signalled; then
  wait # for the ranks to save
  scontrol requeue "$SLURM_JOB_ID" # refused, and harmless, after scancel or preemption
fi
exit $status
