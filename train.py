"""Train a judge with GRPO.

    python train.py configs/tiny.py --lr=3e-4
    torchrun --nproc_per_node 8 train.py configs/qwen3_4b.py

The method is Perception-Judge (Park et al., ICML 2026). A case is an image, a question and three responses whose true
ranking is known by construction: a correct one, one that misreads the image, and one that also reasons badly. The judge
writes a completion: it thinks, then scores each response. A step samples a group of completions per case, rewards them,
and moves the policy towards those that beat their group. The paper trains for one epoch on 3,000 cases, or 46 steps.

Every rank (one per GPU) runs this same loop, and holds a shard of the policy and an engine to sample with.

The algorithm is this file and the top of pj/, best read in this order: case.py, samples.py, rollout.py, reward.py,
grpo.py, packing.py, policy.py, fsdp.py and vllm_engine.py. A Run has training/inputs.py load the data: rows
become cases in data/rows.py, are checked in training/dataset.py, and become tokens in models/prompt.py.

Numbers in comments are the paper's, which are the config's defaults. docs/paper.md lists where we depart from its code.
"""

from itertools import chain
from pathlib import Path

import torch
from torch.optim import AdamW

from pj import grpo
from pj.config import Config
from pj.config_files import from_command_line
from pj.engines.base import EngineOptions
from pj.engines.start import start_engine
from pj.fsdp import RefModel, clip_and_step, full_weights, load_policy, load_ref_model, make_optimizer, size_per_rank
from pj.policy import Policy
from pj.rollout import Sampler, compute_advantages, compute_rewards
from pj.runtime import devices
from pj.runtime.errors import exit_on_user_error
from pj.runtime.storage import lock_folder
from pj.runtime.watchdog import watch
from pj.samples import Group
from pj.training.balance import micro_batches
from pj.training.metrics import UpdateMetrics, skip_groups_without_gradient
from pj.training.pool import PoolSampler, uses_pool
from pj.training.run import Run
from pj.training.sync_check import require_small_gap, sync_and_check
from pj.training.validation import validate_if_due


def train(config: Config) -> None:
    run = Run(config)  # reads the data, and checks it against any checkpoint in out_dir
    inputs = run.inputs  # the prompt encoder, the cases and the starting weights
    config = config.with_checks()  # of a config's own policy_loss

    weights = inputs.weights
    if config.sft_steps:  # which the paper doesn't use. SFT's result is both the first policy and the reference model
        from pj.training.sft import sft_stage  # only here, so that a run without SFT doesn't load it

        weights = sft_stage(run)

    policy = load_policy(weights, config)
    policy.feature_cache = inputs.feature_cache
    ref_model = load_ref_model(weights, policy, config) if config.kl_coef else None
    optimizer = make_optimizer(policy, config.lr, config.offload_optimizer)  # lr: 7.5e-7
    run.enter(run.grpo_stage, policy, optimizer)  # loads the latest checkpoint, if there is one

    engine_options = EngineOptions(
        name=config.engine,
        memory=config.engine_memory,
        tensor_parallel=config.tensor_parallel,
        max_length=config.max_prompt_tokens + config.max_response_tokens,
        max_images=inputs.data.max_images,
        will_sync=True,
        logprob_temperature=config.temperature if config.importance_cap else 1.0,  # only for that option
        vllm_args=config.vllm_args,
    )
    engine = start_engine(weights, inputs.encoder, engine_options)

    sampler = Sampler(engine, policy, inputs.data.train, config)
    if uses_pool(config):  # for carry_over or skip_equal_groups, neither of which is in the paper
        sampler = PoolSampler(engine, policy, inputs.data.train, config, run.pools)
    sync_and_check(sampler, run.step)  # so that a broken sync stops the run before its first rollout

    with run.saving_when_stopped():  # a signal lets any updates under way finish, and saves the last whole step
        validate_if_due(run, sampler)  # step 0, or the step at which a stopped run had yet to be validated

        for step in range(run.step + 1, run.steps + 1):
            devices.start_timing()

            # Generate: 5 samples for each of the step's 64 cases, of which this rank gets its share.
            rollout = sampler.generate(step)

            # Reward: do a sample's scores put the responses in their true order?
            compute_rewards(rollout.groups, inputs.encoder, config.reward)

            # Advantages: a sample is good or bad only relative to the others of its group.
            compute_advantages(rollout.groups, config.advantages, config.orders)

            # Update: one optimizer step per minibatch of 16 groups, in memory that the sleeping engine has freed.
            engine.sleep()
            optimizer.param_groups[0]["lr"] = config.lr * float(config.lr_schedule(step, run.steps))
            metrics = update_policy(policy, ref_model, optimizer, minibatches_of(rollout.groups, config), config, step)

            # Sync: the engine wakes with the new weights.
            engine.sync(full_weights(policy))

            run.log(step, rollout, metrics)
            run.save_if_due()  # every 30 steps, and at the last
            validate_if_due(run, sampler)  # as eval_every says, and at the last step. A new best is saved too
    run.export(weights)  # final/ and best/, laid out like the starting weights


def minibatches_of(groups: list[Group], config: Config) -> list[list[Group]]:
    """Split this rank's groups among the step's updates. A minibatch may be empty on this rank."""
    size = config.prompts_per_update
    updates = range(config.prompts_per_step // size)
    return [[group for group in groups if group.index // size == update] for update in updates]


@devices.timed("update")
def update_policy(
    policy: Policy,
    ref_model: RefModel | None,
    optimizer: AdamW,
    minibatches: list[list[Group]],
    config: Config,
    step: int,
) -> dict[str, float]:
    """Make one optimizer step per minibatch, so that each sample is trained on once."""
    metrics = UpdateMetrics(config)
    sizes = [size_per_rank(groups) for groups in minibatches]  # the loss's divisors. Groups skipped below still count
    minibatches = skip_groups_without_gradient(minibatches, policy, metrics)  # equal rewards, with no KL term

    # Split each minibatch into packed micro-batches that fit in memory. Samples move between ranks to even out the
    # work, but each stays whole and occurs once. A rank that is left with none gets a batch with no samples.
    updates = [micro_batches(groups, config.micro_batch_tokens) for groups in minibatches]

    # The old policy is the one that sampled, so its log-probs are taken now. The first update needs no such pass.
    with torch.no_grad(), devices.timed("old"):
        for batch in chain(*updates[1:]):
            batch.old = policy(batch)
            metrics.add_gaps(batch, batch.old)
    if ref_model and step > 1:  # in step 1 the reference equals the old policy, and needs no pass
        with torch.no_grad(), devices.timed("reference"):
            for batch in chain(*updates):
                batch.ref = ref_model(batch)

    for batches, size in zip(updates, sizes, strict=True):
        for batch in batches:  # gradients accumulate
            new = policy(batch)  # the sampled tokens' log-probs. `.tempered` is at the sampling temperature
            if batch.old is None:  # in a step's first update, the policy is still the old one
                batch.old = new.detach()
                metrics.add_gaps(batch, batch.old)
            if batch.ref is None:  # in step 1, or with no KL term
                batch.ref = batch.old
            loss = grpo.loss(new.tempered, batch.old.tempered, batch.ref.tempered, batch, size, config)
            metrics.add(batch, new, loss)
            loss.total.backward()
        if batches is updates[0]:  # before the first optimizer step, while the weights are those that sampled
            require_small_gap(metrics.engine_gap(), config)
        metrics.grad_norms.append(clip_and_step(optimizer))
    return metrics.means(optimizer.param_groups[0]["lr"])


def main() -> None:
    with exit_on_user_error():
        config, is_dry_run = from_command_line()
        if is_dry_run:
            from pj.training.dry_run import dry_run

            dry_run(config)
            return
        with devices.process_group(), watch(), lock_folder(Path(config.out_dir).expanduser()):
            train(config)


if __name__ == "__main__":
    main()
