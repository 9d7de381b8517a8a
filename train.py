"""Train a judge with GRPO.

    python train.py configs/tiny.py --lr=3e-4
    torchrun --nproc_per_node 8 train.py configs/qwen3_4b.py

The method is Perception-Judge (Park et al., ICML 2026). A case is an image, a question and three responses whose true
ranking is known by construction: a correct one, one that misreads the image, and one that also reasons badly. The judge
writes a completion: it thinks, then scores each response. A step samples a group of completions per case, rewards them,
and moves the policy towards those that beat their group. The paper trains for one epoch on 3,000 cases, or 46 steps.

Every rank (one per GPU) runs this same loop, and holds a shard of the policy and an engine to sample with.

The algorithm is this file and the top of pj/, best read in this order: case.py, rollout.py, reward.py, grpo.py,
packing.py, policy.py, fsdp.py and vllm_engine.py.

Numbers in comments are the paper's, which are the config's defaults. docs/paper.md lists where we depart from its code.
"""

from itertools import chain

import torch
from torch.optim import AdamW

from pj import grpo
from pj.case import Group
from pj.config import Config, from_command_line
from pj.engines import EngineOptions, Sampling, start_engine
from pj.fsdp import RefModel, clip_and_step, full_weights, load_policy, load_ref_model, make_optimizer, size_per_rank
from pj.policy import Policy, PolicyOptions
from pj.rollout import RolloutOptions, Sampler, compute_advantages, compute_rewards
from pj.runtime.devices import process_group, timed
from pj.runtime.errors import exit_on_user_error
from pj.runtime.storage import lock_folder
from pj.runtime.watchdog import watch
from pj.training.balance import micro_batches
from pj.training.dry_run import dry_run
from pj.training.folder import RunFolder
from pj.training.inputs import load_inputs
from pj.training.metrics import UpdateMetrics, skip_groups_without_gradient
from pj.training.pool import generate_from_pool
from pj.training.run import Run
from pj.training.sft import sft_stage
from pj.training.sync_check import require_small_gap, sync_and_check
from pj.training.validation import Validation


def train(config: Config) -> None:
    folder = RunFolder(config)  # out_dir, with the checkpoint to resume from, if any
    inputs = load_inputs(config)  # the prompt encoder, the cases and the starting weights
    folder.begin(inputs)
    config = config.with_checks()  # wraps any functions that the config defines, so that errors name them

    # SFT, which the paper doesn't use. Its result is then both the first policy and the reference model.
    weights = sft_stage(inputs, folder, config) if config.sft_steps else inputs.weights

    options = config.subset(PolicyOptions)
    policy = load_policy(weights, options)
    ref_model = load_ref_model(weights, policy, options) if config.kl_coef else None
    optimizer = make_optimizer(policy, config.lr, config.offload_optimizer)  # lr: 7.5e-7
    run = Run(folder, inputs, policy, optimizer)  # loads the checkpoint into the policy and the optimizer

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

    # 32,768 tokens at most, temperature 1, top-p 0.95, top-k 20.
    sampling = Sampling(config.max_response_tokens, config.temperature, config.top_p, config.top_k, config.stop_loops)
    sampler = Sampler(engine, policy, inputs.data.train, sampling, config.subset(RolloutOptions))
    sync_and_check(sampler, config, run.step)  # so that a broken sync stops the run before its first rollout

    # log_and_save writes a checkpoint of the policy and the optimizer every 30 steps, after the last step, and at a new
    # best validation reward. A signal lets any updates under way finish, and then saves the last whole step.
    with run.saving_when_stopped():
        for step in range(run.step + 1, run.steps + 1):
            # Generate: 5 samples for each of the step's 64 cases, of which this rank gets its share.
            # Every 2 steps, the previous step's validation shares this batch, since both use the same weights.
            validation = Validation(sampler, run.cases_to_validate(), config)
            if not config.carry_over and not config.skip_equal_groups:  # neither is in the paper
                rollout = sampler.generate(step, validation.jobs)
            else:
                rollout = generate_from_pool(sampler, step, run.pool, validation.jobs)

            # Log the previous step, if it was validated just now. Save it if it is the new best.
            run.log_and_save(validation.finish())

            # Reward: do a sample's scores put the responses in their true order?
            compute_rewards(rollout.groups, inputs.encoder, config.reward)

            # Advantages: a sample is good or bad only relative to the others of its group.
            compute_advantages(rollout.groups, config.advantages, config.orders)

            # Update: one optimizer step per minibatch of 16 groups, in memory that the sleeping engine has freed.
            engine.sleep()
            optimizer.param_groups[0]["lr"] = config.lr * float(config.lr_schedule(step, run.steps))
            minibatches: list[list[Group]] = [[] for _ in range(config.prompts_per_step // config.prompts_per_update)]
            for group in rollout.groups:
                minibatches[group.index // config.prompts_per_update].append(group)
            ref = ref_model if step > 1 else None  # in step 1 the reference equals the old policy: skip its pass
            metrics = update_policy(policy, ref, optimizer, minibatches, config, check_engine=True)

            # Sync: the engine wakes with the new weights.
            engine.sync(full_weights(policy))

            # Log this step, unless its validation is due first. Every 30th step and the last are saved at once.
            run.record(step, rollout, metrics)
            run.log_and_save()

        # The last step's validation has no batch to share.
        run.log_and_save(Validation(sampler, run.cases_to_validate(), config).finish())
    run.export(weights)  # final/ and best/, laid out like the starting weights


@timed("update")
def update_policy(
    policy: Policy,
    ref_model: RefModel | None,
    optimizer: AdamW,
    minibatches: list[list[Group]],
    config: Config,
    check_engine: bool = False,
) -> dict[str, float]:
    """Make one optimizer step per minibatch, so that each sample is trained on once."""
    objective = config.subset(grpo.Objective)
    metrics = UpdateMetrics(config)
    sizes = [size_per_rank(groups) for groups in minibatches]  # groups skipped below still count
    minibatches = skip_groups_without_gradient(minibatches, policy, metrics)  # equal rewards, with no KL term

    # Split each minibatch into packed micro-batches that fit in memory. Samples move between ranks to even out the
    # work, but each stays whole and occurs once. A rank that is left with none gets a batch with no samples.
    updates = [micro_batches(groups, config.micro_batch_tokens) for groups in minibatches]

    # The old policy is the one that sampled, so its log-probs are taken now. The first update needs no such pass.
    with torch.no_grad(), timed("old"):
        for batch in chain(*updates[1:]):
            batch.old = policy(batch)
            metrics.add_gaps(batch, batch.old)
    if ref_model:
        with torch.no_grad(), timed("reference"):
            for batch in chain(*updates):
                batch.ref = ref_model(batch)

    for batches, size in zip(updates, sizes, strict=True):
        for batch in batches:  # gradients accumulate
            new = policy(batch)
            if batch.old is None:  # in a step's first update, the policy is still the old one
                batch.old = new.detach()
                metrics.add_gaps(batch, batch.old)
            if batch.ref is None:  # in step 1, or with no KL term
                batch.ref = batch.old
            loss = grpo.loss(new.tempered, batch.old.tempered, batch.ref.tempered, batch, size, objective)
            metrics.add(batch, new, loss)
            loss.total.backward()
        if check_engine and batches is updates[0]:  # the last moment at which the weights are those of a whole step
            require_small_gap(metrics.engine_gap(), config)
        metrics.check_own_loss()  # a config's own policy_loss must be finite
        metrics.grad_norms.append(clip_and_step(optimizer))
    return metrics.means(optimizer.param_groups[0]["lr"])


def main() -> None:
    with exit_on_user_error():
        config, is_dry_run = from_command_line()
        if is_dry_run:
            dry_run(config)
            return
        with process_group(), watch(), lock_folder(config.out_dir):
            train(config)


if __name__ == "__main__":
    main()
