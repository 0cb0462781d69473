"""Wraps a chat template so that another program, given the same messages, builds our prompt."""

import json

from multi_token.inputs.template import PromptBuilder

# Runs first, and hands the template each message with the `content` that CONTENT makes of `message`.
_REWRITE = (
    "{%- set rewritten = namespace(messages=[]) -%}"
    "{%- for message in messages -%}CONTENT"
    "{%- set rewritten.messages = rewritten.messages + [MESSAGE] -%}"
    "{%- endfor -%}"
    "{%- set messages = rewritten.messages -%}"
)
_JOINED = (
    "{%- set text -%}"
    "{%- if message.content is string -%}{{ message.content }}{%- else -%}"
    "{%- for part in message.content or [] -%}"
    "{%- if part.type != 'text' -%}{{ ITEM }}"
    "{%- else -%}{{ '\\n' if not loop.first and loop.previtem.type == 'text' else '' }}{{ part.text }}{%- endif -%}"
    "{%- endfor -%}{%- endif -%}"
    "{%- endset -%}"
)
_MARKER = "<__media"  # How llama.cpp's stand-in for an item starts.


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _rewriting(prompt_builder: PromptBuilder, item: str, message: str) -> str:
    content = _JOINED.replace("ITEM", _literal(item))
    if end := prompt_builder.renderer.added_end:
        content += (
            "{%- if message.role == 'assistant' -%}"
            f"{{%- set text = text.rstrip() + {_literal(end)} + text[text.rstrip() | length :] -%}}"
            "{%- endif -%}"
        )
    return _REWRITE.replace("MESSAGE", message).replace("CONTENT", content)


def _own(prompt_builder: PromptBuilder) -> str:
    """A checkpoint that reasons turns the switch on again in its own template."""
    template = prompt_builder.tokenizer.get_chat_template()
    return "{%- set enable_thinking = false -%}" * ("enable_thinking" in template) + template


def for_transformers(prompt_builder: PromptBuilder, item: str) -> str:
    """A processor gives content as parts. `item` is the text that stands for one of media."""
    if prompt_builder.renderer.content_as_parts and not prompt_builder.renderer.added_end:
        return _own(prompt_builder)
    content = "[{'type': 'text', 'text': text}]" if prompt_builder.renderer.content_as_parts else "text"
    if prompt_builder.renderer.content_as_parts:
        content = f"{content} if message.role == 'assistant' else message.content"
    return _rewriting(prompt_builder, item, f"dict(message, content={content})") + _own(prompt_builder)


def for_llama_cpp(prompt_builder: PromptBuilder) -> str:
    """llama.cpp puts a marker in the text for each item."""
    if not prompt_builder.renderer.content_as_parts:
        rewriting = (
            _rewriting(prompt_builder, "", "{'role': message.role, 'content': text}")
            if prompt_builder.renderer.added_end
            else ""
        )
        return rewriting + _own(prompt_builder)
    # SmolVLM's writes something else before a turn that starts with a picture, so it is shown one there.
    opening = f"([{{'type': 'image'}}] if text.startswith('{_MARKER}') else [])"
    rewriting = _rewriting(
        prompt_builder, "", f"{{'role': message.role, 'content': {opening} + [{{'type': 'text', 'text': text}}]}}"
    )
    return (
        f"{rewriting}{{%- set prompt -%}}{_own(prompt_builder)}{{% endset -%}}"
        f"{{{{ prompt.replace('<image>{_MARKER}', '{_MARKER}') }}}}"
    )
