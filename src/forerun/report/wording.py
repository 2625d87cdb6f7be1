"""A run's figures as sentences, for the terminal and the page alike."""

from typing import Any

from forerun.report.units import duration, flops, size


def describe_mixed_mfu(figures: dict[str, Any]) -> str:
    basis = figures["mfu_basis"]
    return (
        f"{figures['mfu']['mixed_peak']:.1%} MFU against the mixed peak of {flops(basis['mixed_peak_flops_per_s'])}/s: "
        f"{basis['mixed_peak_description']}"
    )


def describe_offload(figures: dict[str, Any]) -> str:
    offload = figures["offload"]
    return (
        f"{size(figures['offloaded_bytes'])} moved at {offload['link_bytes_per_s'] / 1e9:.3g} GB/s; "
        f"computing stood still for {duration(offload['exposed_seconds'])}; "
        f"the host updated {offload['share_updated_on_host']:.0%} of the weights"
    )


def describe_diloco(figures: dict[str, Any]) -> str:
    diloco, mfu = figures["diloco"], figures["mfu"]
    return (
        f"{diloco['rounds']:,} rounds with {len(diloco['workers'])} worker(s), "
        f"{diloco['own_tokens']:,} tokens by this one; "
        f"{size(diloco['sent_bytes'])} sent, {size(diloco['received_bytes'])} received; "
        f"training stood still for {duration(diloco['sync_seconds'])}, "
        f"so MFU is {mfu['with_sync']:.1%} with sync and {mfu['steps_only']:.1%} without"
    )
