"""Wraps a chat template so that another program, given the same messages, builds our prompt."""

import json

from multi_token.inputs.template import Prompter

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


def _rewriting(prompter: Prompter, item: str, message: str) -> str:
    content = _JOINED.replace("ITEM", _literal(item))
    if end := prompter.renderer.added_end:
        content += (
            "{%- if message.role == 'assistant' -%}"
            f"{{%- set text = text.rstrip() + {_literal(end)} + text[text.rstrip() | length :] -%}}"
            "{%- endif -%}"
        )
    return _REWRITE.replace("MESSAGE", message).replace("CONTENT", content)


def _own(prompter: Prompter) -> str:
    """A checkpoint that reasons turns the switch on again in its own template."""
    template = prompter.tokenizer.get_chat_template()
    return "{%- set enable_thinking = false -%}" * ("enable_thinking" in template) + template


def for_transformers(prompter: Prompter, item: str) -> str:
    """A processor gives content as parts. `item` is the text that stands for one of media."""
    if prompter.renderer.content_as_parts and not prompter.renderer.added_end:
        return _own(prompter)
    content = "[{'type': 'text', 'text': text}]" if prompter.renderer.content_as_parts else "text"
    if prompter.renderer.content_as_parts:
        content = f"{content} if message.role == 'assistant' else message.content"
    return _rewriting(prompter, item, f"dict(message, content={content})") + _own(prompter)


def for_llama_cpp(prompter: Prompter) -> str:
    """llama.cpp puts a marker in the text for each item."""
    if not prompter.renderer.content_as_parts:
        rewriting = (
            _rewriting(prompter, "", "{'role': message.role, 'content': text}") if prompter.renderer.added_end else ""
        )
        return rewriting + _own(prompter)
    # SmolVLM's writes something else before a turn that starts with a picture, so it is shown one there.
    opening = f"([{{'type': 'image'}}] if text.startswith('{_MARKER}') else [])"
    rewriting = _rewriting(
        prompter, "", f"{{'role': message.role, 'content': {opening} + [{{'type': 'text', 'text': text}}]}}"
    )
    return (
        f"{rewriting}{{%- set prompt -%}}{_own(prompter)}{{% endset -%}}"
        f"{{{{ prompt.replace('<image>{_MARKER}', '{_MARKER}') }}}}"
    )
