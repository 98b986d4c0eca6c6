"""The flags of llama-server's that are not settings here. One that ends in `=` takes a value."""

from dataclasses import dataclass

# They change no answer. Either we do that anyway, or it tunes a part that we do not have.
NEEDLESS = """
    --jinja --prefill-assistant --no-skip-chat-parsing -e --escape --no-context-shift --tags=
    --cache-prompt --cache-reuse= -sps= --slot-prompt-similarity= --slot-save-path= --swa-full
    -kvu --kv-unified -no-kvu --no-kv-unified --cache-idle-slots --no-cache-idle-slots
    -ctxcp= --ctx-checkpoints= --swa-checkpoints= -cms= --checkpoint-min-step=
    -cpent= --checkpoint-every-n-tokens= -dt= --defrag-thold=
    -cb --cont-batching -nocb --no-cont-batching --warmup --no-warmup -bs --backend-sampling
    --fit= -fitt= --fit-target= -fitc= --fit-ctx= --check-tensors
    --prio= --prio-batch= --poll= --poll-batch= --cpu-strict= --cpu-strict-batch=
    --no-mmproj --no-mmproj-auto --mmproj-offload --no-mmproj-offload
    --spec-default --spec-ngram-mod-n-min= --spec-ngram-mod-n-max= --spec-ngram-mod-n-match=
    --spec-ngram-simple-size-n= --spec-ngram-simple-size-m= --spec-ngram-simple-min-hits=
    --spec-ngram-map-k-size-n= --spec-ngram-map-k-size-m= --spec-ngram-map-k-min-hits=
    --spec-ngram-map-k4v-size-n= --spec-ngram-map-k4v-size-m= --spec-ngram-map-k4v-min-hits=
    --spec-ngram-size-n= --spec-ngram-size-m= --spec-ngram-min-hits=
    --spec-draft-n-max= --spec-draft-n-min= --draft-n= --draft-max= --draft-min= --draft-n-min=
    --metrics --props --no-slots --perf --no-perf -to= --timeout= --threads-http=
    --sse-ping-interval= --models-autoload --models-memory-margin= -no-ag --no-agent
    --ui --webui --no-ui --no-webui --no-ui-mcp-proxy --no-webui-mcp-proxy
    --ui-config= --webui-config= --ui-config-file= --webui-config-file=
    -v --verbose --log-verbose -lv= --verbosity= --log-verbosity= --log-disable --log-file=
    --log-colors= --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps
    --log-jsonl --no-log-jsonl --stop-timeout= --dedup-cache-models
"""
WITH_A_COMMAND = (
    "A [[model]] with a `command` runs llama-server itself, with any flags: see docs/models.md."
)
# By the way round them.
REFUSED = {
    WITH_A_COMMAND: """
        -mm= --mmproj= -mmu= --mmproj-url= --mmproj-auto -mmdev= --mmproj-device=
        --image-min-tokens= --image-max-tokens= --mtmd-batch-max-tokens= --video-fps=
        --video-timestamp-interval= --video-ffmpeg-dir= --media-path= --media-allow-private-urls
        --tts-lang= --tts-voice= --tts-use-guide-tokens -mv= --model-vocoder=
        -hfv= -hfrv= --hf-repo-v= -hffv= --hf-file-v=
        --rpc= --moe-cache-mib= --moe-cache-cpu-share= --override-kv= --ple= --shard=
        -dr= --docker-repo= --control-vector= --control-vector-scaled= --control-vector-layer-range=
        --grammar= --grammar-file= -j= --json-schema= -jf= --json-schema-file= -sp --special
        --no-jinja --skip-chat-parsing --no-prefill-assistant --no-escape --no-cache-prompt
        --spm-infill --embd-normalize= --log-prompts-dir=
        --spec-type= -md= --model-draft= --spec-draft-model= -hfd= -hfrd= --hf-repo-draft=
        --spec-draft-hf= -ngld= --gpu-layers-draft= --n-gpu-layers-draft= --spec-draft-ngl=
        -devd= --device-draft= --spec-draft-device= -cd= --ctx-size-draft=
        -ctkd= --cache-type-k-draft= --spec-draft-type-k=
        -ctvd= --cache-type-v-draft= --spec-draft-type-v=
        -td= --threads-draft= --spec-draft-threads=
        -tbd= --threads-batch-draft= --spec-draft-threads-batch=
        -Cd= --cpu-mask-draft= --spec-draft-cpu-mask=
        -Crd= --cpu-range-draft= --spec-draft-cpu-range=
        -Cbd= --cpu-mask-batch-draft= --spec-draft-cpu-mask-batch=
        --cpu-strict-draft= --spec-draft-cpu-strict=
        --cpu-strict-batch-draft= --spec-draft-cpu-strict-batch=
        --prio-draft= --spec-draft-prio= --prio-batch-draft= --spec-draft-prio-batch=
        --poll-draft= --spec-draft-poll= --poll-batch-draft= --spec-draft-poll-batch=
        -otd= --override-tensor-draft= --spec-draft-override-tensor=
        -cmoed --cpu-moe-draft --spec-draft-cpu-moe
        -ncmoed= --n-cpu-moe-draft= --spec-draft-n-cpu-moe= --spec-draft-ncmoe=
        --draft-p-split= --spec-draft-p-split= --draft-p-min= --spec-draft-p-min=
        --spec-draft-n-ubatch= --spec-draft-sampling= --spec-synth-len= --spec-synth-rates=
        --spec-draft-backend-sampling --no-spec-draft-backend-sampling
        -lcs= --lookup-cache-static= -lcd= --lookup-cache-dynamic=
        --embd-gemma-default --fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default
        --fim-qwen-7b-spec --fim-qwen-14b-spec --fim-qwen-30b-default --gpt-oss-20b-default
        --gpt-oss-120b-default --vision-gemma-4b-default --vision-gemma-12b-default
    """,
    "For its chat app and tools, run llama-server yourself and give its URL to --upstream.": """
        --path= --tools= --tools-runtime= --allow-unauthenticated-tools -ag --agent
        --mcp-servers-config= --mcp-servers-json= --connect --connect-code=
        --ui-mcp-proxy --webui-mcp-proxy --ui-mcp-proxy-allow-private-urls
    """,
    "Put a reverse proxy in front.": "--ssl-key-file= --ssl-cert-file= --api-prefix= --reuse-port",
    "Name the web origins with --allow-origin.": """
        --cors-origins= --cors-methods= --cors-headers= --cors-credentials --no-cors-credentials
    """,
    "Start warmslot under taskset.": """
        -C= --cpu-mask= -Cr= --cpu-range= -Cb= --cpu-mask-batch= -Crb= --cpu-range-batch=
    """,
    "Use --overflow trim, which drops a long chat's oldest turns.": "--context-shift",
    "Use --ctx, which is never divided among the slots.": "--kv-unified-per-slot=",
    "Set the variable HF_TOKEN.": "-hft= --hf-token=",
    "Set the variable HF_HUB_OFFLINE=1.": "--offline",
    "Use --models-max to limit how many models are loaded.": "--no-models-autoload",
    "`warmslot doctor` shows the devices and the models.": "--list-devices -cl --cache-list",
    "See --help.": "--license --usage --completion-bash",
}


@dataclass(frozen=True)
class OtherFlag:
    name: str
    is_switch: bool
    way_round: str | None
    """None if it is needless."""


OTHER_FLAGS = [
    OtherFlag(flag.removesuffix("="), not flag.endswith("="), way_round)
    for way_round, flags in [(None, NEEDLESS), *REFUSED.items()]
    for flag in flags.split()
]
