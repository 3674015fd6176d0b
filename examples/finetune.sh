#!/usr/bin/env bash
# A launch script of the usual kind. Debug it unchanged, or turn it into a debug config:
#   dsdebug exec -- bash finetune.sh
#   dsdebug generate finetune.sh
set -euo pipefail
cd "$(dirname "$0")"

NUM_GPUS=${NUM_GPUS:-2}
MASTER_PORT=${MASTER_PORT:-29500}
OUTPUT_DIR=${OUTPUT_DIR:-out}
export TOKENIZERS_PARALLELISM=false

mkdir -p "$OUTPUT_DIR"
deepspeed --num_gpus "$NUM_GPUS" --master_port "$MASTER_PORT" finetune.py \
    --deepspeed zero2.json \
    --steps 2 \
    --learning_rate 5e-5 \
    --output_dir "$OUTPUT_DIR" \
    2>&1 | tee "$OUTPUT_DIR/finetune.log"
