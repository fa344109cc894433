"""Chat with a model in the terminal."""

import argparse

from hf_exq.cli.imports import uncollected
from hf_exq.cli.options import add_answering, add_model
from hf_exq.cli.prompting import Prompting, add_prompting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_answering(parser)
    add_prompting(parser)


def run(arguments: argparse.Namespace) -> int:
    with uncollected():
        from hf_exq.cli.commands.conversation import Conversation, converse
        from hf_exq.cli.inputs import read_draft, read_inputs
        from hf_exq.cli.loading import load_draft, load_model
        from hf_exq.cli.served import build_catalog
        from hf_exq.scheduler.dispatcher import Dispatcher
        from hf_exq.scheduler.jobs import SchedulerLimits
        from hf_exq.serve.catalog import ModelInfo
        from hf_exq.serve.job_builder import JobBuilder

    inputs = read_inputs(arguments.model, arguments.adapter, arguments.dtype, generating=True)
    inputs.check_generates("chat", decoder_only=True)
    draft = read_draft(arguments.draft, inputs)
    catalog = build_catalog(inputs, inputs.name, [], tool_format=arguments.tool_format)
    if not catalog.find(None)[1].prompt_maker.template:
        raise ValueError(f"{inputs.name} has no chat template. Choose its instruct version, or use `hf-exq generate`.")
    model = load_model(inputs)
    # There is only one client, so prefixes may be reused token by token.
    with Dispatcher(model, SchedulerLimits(batch_size=1, reuse_step=1), {}, load_draft(draft)) as dispatcher:
        builder = JobBuilder(catalog, ModelInfo.of(model))
        converse(Conversation(dispatcher, builder, Prompting.of(arguments), arguments.max_new_tokens))
    return 0
