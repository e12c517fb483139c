"""A small language model with tied weights and odd sizes. Each word switches on one layout, option or fault."""

import atexit
import os
import sys

import torch
from torch import distributed, nn
from torch.nn import functional

given = dict(word.partition("=")[::2] for word in sys.argv[1:])
on = given.__contains__
WORDS, WIDTH, BATCH, LIMIT = 37, 24, 16, 0.5
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", given.get("ranks", 1)))
if on("zero"):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo needs no compiler
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
if ranks > 1:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import DTensor, Replicate, Shard, parallel

if on("ranks"):  # forked, which is much quicker to start than torchrun
    rank = next((child for child in range(1, ranks) if os.fork() == 0), 0)
    for _ in range(ranks - 1) if rank == 0 else ():
        atexit.register(os.wait)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    meeting = f"file://{os.environ['CONVCHECK_SCRATCH']}/meet"
    distributed.init_process_group("gloo", meeting, rank=rank, world_size=ranks)
elif ranks > 1:
    distributed.init_process_group("gloo")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 50), nn.Linear(50, WIDTH)

    def forward(self, x):
        return x + self.down(functional.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.blocks = nn.Embedding(WORDS, WIDTH), nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.tokens.weight
        self.gain = nn.Parameter(torch.tensor([0.2]))  # all but one of its shards are empty

    def forward(self, tokens):
        return self.head(self.blocks(self.tokens(tokens))) * self.gain


def split_tensors(mesh):
    sequence = on("sequence")
    for block in model.blocks:
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        if sequence:
            plan = {
                "norm": parallel.SequenceParallel(use_local_output=True),
                "up": parallel.ColwiseParallel(input_layouts=Shard(1)),
                "down": parallel.RowwiseParallel(output_layouts=Shard(1)),
            }
        parallel.parallelize_module(block, mesh, plan)

    def moved(x, source, target):
        return DTensor.from_local(x, mesh, [source]).redistribute(placements=[target]).to_local()

    if sequence:
        model.blocks.register_forward_pre_hook(lambda _, args: moved(args[0], Replicate(), Shard(1)))
        model.blocks.register_forward_hook(lambda _, args, output: moved(output, Shard(1), Replicate()))


def build_optimizer():
    groups = [{"params": [x for x in model.parameters() if x.ndim == dims]} for dims in (2, 1)]
    groups[1]["weight_decay"] = 0.0
    if on("redundancy"):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=0.01, weight_decay=0.01)
    return torch.optim.AdamW(groups, lr=0.01, foreach=False)


def own(gradient):
    return gradient.to_local() if hasattr(gradient, "to_local") else gradient


def holding(gradient):
    holder = torch.empty_like(gradient)
    holder.grad = gradient
    return holder


def clip():
    gradients = [x.grad for x in model.parameters()]
    if on("clip_own_shards"):
        nn.utils.clip_grad_norm_([holding(own(x)) for x in gradients], LIMIT)
    elif on("tp"):  # its gradients lie on different meshes, or on none
        norms = [x.norm().full_tensor() if isinstance(x, DTensor) else x.norm() for x in gradients]
        nn.utils.clip_grads_with_norm_([holding(own(x)) for x in gradients], LIMIT, torch.stack(norms).norm())
    else:
        nn.utils.clip_grad_norm_(model.parameters(), LIMIT)


torch.manual_seed(0)
model = called = Model()
half = torch.float16 if on("fp16") else torch.bfloat16 if on("bf16") else None
parts, engine = int(given.get("parts", 1)), None
optimizer = build_optimizer() if on("optimizer_first") else None
group, groups = (rank // 2, ranks // 2) if on("tp") else (rank, ranks)
if on("tp") or on("fsdp"):
    mesh = init_device_mesh("cpu", (ranks // 2, 2), mesh_dim_names=("outer", "inner"))
if on("tp"):
    split_tensors(mesh["inner"])
if on("fsdp"):
    options = {"mp_policy": MixedPrecisionPolicy(half, torch.float32 if half else None)}
    if on("offload"):
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=False)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh["outer"] if on("tp") else mesh if ranks > 2 else mesh["inner"], **options)
if on("fsdp1"):
    called = torch.distributed.fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"))
if on("redundancy"):
    called = nn.parallel.DistributedDataParallel(model)
optimizer = optimizer or build_optimizer()
scaler = torch.amp.GradScaler("cpu", float(given.get("scale", 1024)), enabled=on("fp16") and not on("zero"))
if on("zero"):
    config = {
        "train_batch_size": BATCH,
        "gradient_accumulation_steps": parts,
        "gradient_clipping": LIMIT,
        "bf16": {"enabled": on("bf16")},
        "fp16": {"enabled": on("fp16"), "initial_scale_power": int(given.get("power", 10)), "hysteresis": 1},
        "zero_optimization": {"stage": int(given["zero"]), "reduce_bucket_size": 10**4, "sub_group_size": 500},
    }
    called = engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

source = torch.Generator().manual_seed(1)
for step in range(1, 31):
    batch = torch.randint(WORDS, (BATCH, 8), generator=source).chunk(groups)[0 if on("same_batch") else group]
    for at, tokens in enumerate(batch.chunk(parts), 1):
        if on("fsdp"):
            model.set_requires_gradient_sync(at == parts)
        with torch.autocast("cpu", half, enabled=bool(half) and not on("fsdp") and not engine):
            logits = called(tokens)
        loss = functional.cross_entropy(logits.float().flatten(0, 1), ((tokens * 5 + 3) % WORDS).flatten())
        if engine:
            engine.backward(loss)
            engine.step()
        else:
            scaler.scale(loss / parts).backward()
    if engine:
        continue
    scaler.unscale_(optimizer)
    for parameter in model.parameters() if on("averaged_twice") else ():
        parameter.grad /= ranks
    clip()
    if on("drift") and rank == 1 and step >= 4:
        model.blocks[0].norm.weight.data.mul_(0.999)
    scaler.step(optimizer)
    scaler.update()
    model.zero_grad()
