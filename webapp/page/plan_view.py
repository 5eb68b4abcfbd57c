"""A plan as HTML: a bar for each card, the notes, stock's placement beside ours, and what can be exported."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING

from models.hardware.cards import Usage, label
from models.placement.plan import Plan, Share
from models.serving.manager import Manager
from models.settings import Settings, flag
from models.utils.units import format_size
from webapp.page.conversation_view import ConversationView

if TYPE_CHECKING:  # it imports torch
    from models.suggestions import Suggestions

SECRET = ("backend_key", "vllm_args")  # vLLM's own flags may hold a key
PLACING = ("gpus", "placement", "attention")
GIVEN = ("max_batch", "max_upload", "max_new_tokens")  # these mean more when they are given, even at their defaults


def command_line(plan: Plan, settings: Settings, saved: Mapping[str, object]) -> str:
    """Gives this plan again. So it spells out what was chosen, and what the `saved` settings would else override."""
    words, chosen = ["shardchat"], {"dtype": plan.dtype, "quantize": plan.quantize, "context": plan.shape.context}
    settings = settings.replace(model=plan.model, **chosen)
    for name, field in Settings.model_fields.items():
        value = getattr(settings, name)
        is_needed = name in PLACING or saved.get(name, value) != value or (name in GIVEN and settings.is_given(name))
        if (value == field.default and not is_needed) or name in SECRET or (name == "device_map" and not value):
            continue
        if field.title == "SIZE":
            value = f"{value >> 20}MiB" if value % 2**20 == 0 else f"{value}B"
        text = "device_map.json" if name == "device_map" else "" if value is None else str(value)
        words += (
            [flag(name)] if value is True else [f"{flag(name)}={text}"] if text.startswith("-") else [flag(name), text]
        )
    return shlex.join(words)


@dataclass(frozen=True)
class PlanView:
    view: ConversationView

    def plan(self, plan: Plan, heading: str, usage: list[Usage] | None = None) -> str:
        t, live = self.view.t, {one.card.gpu: one for one in usage or []}
        quantized = "" if plan.quantize == "none" else f" · {plan.quantize}"
        context = t("{count:,} tokens", count=plan.shape.context)
        summary = f"{plan.dtype}{quantized} · {plan.attention} · {context}"
        legend = "".join(f'<span><i class="{kind}"></i>{name}</span>' for kind, name in self._kinds().items())
        return (
            f'<h4>{heading}</h4><p class="summary">{summary}</p>'
            + (self.view.error(plan.refusal) if plan.refusal else "")
            + "".join(self._card(share, live.get(share.card.gpu)) for share in plan.shares)
            + f'<p class="legend">{legend}</p>{self.view.notes(plan.notes)}'
        )

    def in_use(self, manager: Manager) -> str:
        backend = manager.backend
        if backend and backend.plan:
            return self.plan(backend.plan, self.view.t("In use"), backend.usage)
        return self.view.notes(backend.notes if backend else [])

    def suggestions(self, found: "Suggestions") -> str:
        t = self.view.t
        if not found.best:
            return self.view.error(found.refusal)
        head = "".join(f"<th>{name}</th>" for name in (t("Model"), t("Precision"), t("Context"), t("Frames")))
        rows = "".join(
            f'<tr><td><button data-choose="{escape(one.model)}">{escape(one.model.rpartition("/")[2])}</button></td>'
            f"<td>{one.precision}</td><td>{one.context:,}</td><td>{one.frames}</td></tr>"
            for one in found.best
        )
        return f"<table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table>{self.view.notes(found.notes)}"

    def _kinds(self) -> dict[str, str]:
        t = self.view.t
        return {
            "others": t("Other programs"),
            "weights": t("Weights"),
            "kv": t("KV cache"),
            "working": t("Working memory"),
            "free": t("Free"),
        }

    def _card(self, share: Share, usage: Usage | None = None) -> str:
        t, card = self.view.t, usage.card if usage else share.card
        left = card.free - share.planned
        sizes = (card.total - card.free, share.weights, share.kv_cache, share.working, max(left, 0))
        parts = [
            (kind, f"{name}: {format_size(size)}", size)
            for (kind, name), size in zip(self._kinds().items(), sizes, strict=True)
        ]
        bar = "".join(
            f'<i class="{kind}" style="flex:{size}" title="{title}"></i>' for kind, title, size in parts if size
        )
        holds = ", ".join(map(t, share.holds))
        figures = [t("{size} planned", size=format_size(share.planned))]
        if usage:
            figures.append(t("{size} in use", size=format_size(usage.ours)))
        if share.fits:
            figures.append(t("{size} free", size=format_size(left)))
        else:
            figures.append(t("{size} short", size=format_size(-share.room)))
        return (
            f'<div class="card{"" if share.fits else " over"}">'
            f"<p><b>{label(card.gpu)}</b> <span>{escape(card.name)}</span>"
            f'<span class="holds">{holds or t("unused")}</span></p>'
            f'<div class="bar" role="img" aria-label="{"; ".join(title for _, title, _ in parts)}">{bar}</div>'
            f'<p class="figures">{" · ".join(figures)}</p></div>'
        )

    def comparison(self, ours: Plan, stock: Plan) -> str:
        t = self.view.t
        verdict = t(
            "After weights and KV cache the tightest card has {ours} left with our plan, and {stock} with stock.",
            ours=format_size(ours.tightest_room),
            stock=format_size(stock.tightest_room),
        )
        if "cpu" in stock.assignment.values():
            verdict += " " + t("Stock sends part of the model to the CPU.")
        cards = "".join(map(self._card, stock.shares))
        return f"<details><summary>{t('Compare with device_map=auto')}</summary><p>{verdict}</p>{cards}</details>"

    def exports(self, plan: Plan, settings: Settings, saved: Mapping[str, object]) -> str:
        t = self.view.t
        commands = "".join(
            f'<pre>{line}</pre><div class="actions">{self._copy(line, t("Copy the command"))}</div>'
            for line in map(escape, (command_line(plan, settings, saved), *plan.public_commands))
        )
        if settings.vllm_args:
            commands += f"<p>{t('Add your own --vllm-args. They are not shown, since they may hold a key.')}</p>"
        if plan.commands:
            return f"<details><summary>{t('Export the command line')}</summary>{commands}</details>"
        device_map = escape(json.dumps(plan.device_map, indent=1))
        about = t(
            "This map is for {model} in {dtype}, with quantization {quantize}.",
            model=plan.model,
            dtype=plan.dtype,
            quantize=plan.quantize,
        )
        return (
            f"<details><summary>{t('Export the command line and the device map')}</summary>{commands}"
            f"<p>{escape(about)}</p><pre>{device_map}</pre>"
            f'<div class="actions">{self._copy(device_map, t("Copy the map"))}'
            f'<button data-save="device_map.json" data-text="{device_map}">{t("Download the map")}</button>'
            "</div></details>"
        )

    def _copy(self, escaped: str, caption: str) -> str:
        return f'<button data-copy="{escaped}" data-done="{self.view.t("Copied")}">{caption}</button>'
