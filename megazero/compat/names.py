"""DeepSpeed's modules, each with its names and where megazero has them."""

from collections.abc import Mapping

# The release whose calls are followed. Libraries choose their code paths by it.
VERSION = "0.20.3+megazero"
LR_SCHEDULES = ["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]


def _from(home: str, names: str) -> dict[str, str]:
    return {name: f"{home}:{name}" for name in names.split()}


_ENGINE = {"DeepSpeedEngine": "megazero.engine.engine:Engine"}
_ACCELERATOR = _from("megazero.compat.accelerator", "get_accelerator")
_COMM = {
    **_from("megazero.compat.comm", "init_distributed get_local_rank get_world_group"),
    **_from(
        "torch.distributed",
        """is_initialized is_available get_rank get_world_size get_global_rank get_backend
        new_group destroy_process_group ProcessGroup ReduceOp barrier monitored_barrier broadcast
        broadcast_object_list all_reduce reduce all_gather all_gather_object all_gather_into_tensor
        gather scatter reduce_scatter reduce_scatter_tensor all_to_all all_to_all_single send recv
        isend irecv P2POp batch_isend_irecv""",
    ),
}
_ZERO = {
    **_from("megazero.compat.start", "Init"),
    **_from("megazero.zero", "GatheredParameters"),
    **_from("megazero.zero.dynamic.attributes", "ZeroParamStatus"),
    **_from("megazero.compat.utils", "register_external_parameter unregister_external_parameter"),
}
_CHECKPOINTING = _from(
    "megazero.compat.checkpointing",
    "checkpoint non_reentrant_checkpoint configure is_configured reset",
)
_LOGGING = _from("megazero.compat.utils", "logger log_dist")
_LEAVES = _from("megazero.compat.utils", "set_z3_leaf_modules unset_z3_leaf_modules")
_LOADER = _from("megazero.compat.utils", "RepeatingLoader")
_FRAGMENTS = _from(
    "megazero.compat.fragments",
    """safe_get_full_fp32_param safe_get_full_grad safe_get_full_optimizer_state
    safe_set_full_fp32_param safe_set_full_grad safe_set_full_optimizer_state
    safe_get_local_fp32_param safe_get_local_grad safe_get_local_optimizer_state
    safe_set_local_fp32_param safe_set_local_grad safe_set_local_optimizer_state""",
)

# Each name's place is "module:attribute", or a module. A module's submodules need no entry in it.
MODULES: Mapping[str, Mapping[str, str]] = {
    "deepspeed": {
        **dict.fromkeys(("__version__", "version"), f"{__name__}:VERSION"),
        **_from("megazero", "add_config_arguments"),
        **_from("megazero.compat.start", "initialize"),
        **_from("megazero.compat.comm", "init_distributed"),
        "dist": "deepspeed.comm",
        **_ENGINE,
        **_ACCELERATOR,
        **_LOGGING,
    },
    "deepspeed.accelerator": _ACCELERATOR,
    "deepspeed.accelerator.real_accelerator": _ACCELERATOR,
    "deepspeed.checkpoint": {},
    "deepspeed.checkpoint.utils": _from("megazero.compat.utils", "clone_tensors_for_torch_save"),
    "deepspeed.checkpointing": _CHECKPOINTING,
    "deepspeed.comm": _COMM,
    "deepspeed.comm.comm": _COMM,
    "deepspeed.ops": {},
    "deepspeed.ops.adagrad": _from("megazero.engine.ops", "DeepSpeedCPUAdagrad"),
    "deepspeed.ops.adam": _from("megazero.engine.ops", "FusedAdam DeepSpeedCPUAdam"),
    "deepspeed.ops.adam.cpu_adam": _from("megazero.engine.ops", "DeepSpeedCPUAdam"),
    "deepspeed.ops.adam.fused_adam": _from("megazero.engine.ops", "FusedAdam"),
    "deepspeed.runtime": {},
    "deepspeed.runtime.activation_checkpointing": {},
    "deepspeed.runtime.activation_checkpointing.checkpointing": _CHECKPOINTING,
    "deepspeed.runtime.dataloader": _LOADER,
    "deepspeed.runtime.engine": _ENGINE,
    "deepspeed.runtime.lr_schedules": {
        "VALID_LR_SCHEDULES": f"{__name__}:LR_SCHEDULES",
        **_from("megazero.compat.schedules", " ".join(LR_SCHEDULES)),
    },
    "deepspeed.runtime.utils": _from("megazero.compat.utils", "see_memory_usage"),
    "deepspeed.runtime.zero": _ZERO,
    "deepspeed.runtime.zero.partition_parameters": {
        **_ZERO,
        **_from("megazero.compat.utils", "zero_wrapper_for_fp_tensor_constructor"),
    },
    "deepspeed.utils": {**_LOGGING, **_LEAVES, **_LOADER, **_FRAGMENTS},
    "deepspeed.utils.logging": _LOGGING,
    "deepspeed.utils.tensor_fragment": _FRAGMENTS,
    "deepspeed.utils.z3_leaf_module": _LEAVES,
    "deepspeed.utils.zero_to_fp32": _from(
        "megazero.compat.zero_to_fp32",
        """get_fp32_state_dict_from_zero_checkpoint convert_zero_checkpoint_to_fp32_state_dict
        load_state_dict_from_zero_checkpoint""",
    ),
    "deepspeed.zero": _ZERO,
    "deepspeed.zero.partition_parameters": _ZERO,
}

# By a part of the missing name. The first that matches counts.
_INSTEAD = (
    (("estimate", "stage3", "stage_1_and_2"), "`megazero plan` estimates a layout's memory"),
    (("pipe",), "pipelines are `megazero pretrain`'s, whose --model takes your own layers"),
    (("inference", "hybrid"), "generate with the model itself, or save it for an inference server"),
    (("moe",), "put the experts in an nn.ModuleList: ranks may take different paths through it"),
    (
        ("tp_model", "tensor_parallel", "sequence_parallel", "groups", "module_inject", "rng"),
        "for tensor parallelism, pass initialize a topology= or use `megazero pretrain`",
    ),
    (("builder",), "nothing needs to be built; remove the call"),
    (
        (".ops.",),
        "use ops.adam, or any optimizer that treats each element on its own, and PyTorch's layers",
    ),
    (("profil", "timer"), "use torch.profiler"),
    ((".comm.",), "use torch.distributed"),
    (("checkpointing",), "use torch.utils.checkpoint"),
    (("launcher",), "start the script with `megazero launch`"),
    (("ondevice",), "build the model under deepspeed.zero.Init()"),
    (
        ("checkpoint", "zero_to_fp32"),
        "any layout loads a checkpoint, and `megazero export` reads it",
    ),
)


def advice_for(name: str) -> str:
    matching = (advice for parts, advice in _INSTEAD if any(p in name.lower() for p in parts))
    return next(
        matching, "docs/deepspeed-scripts.md lists what it has; for the rest, use PyTorch's calls"
    )
