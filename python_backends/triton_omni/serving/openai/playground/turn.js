// One request and its streamed reply, as they appear in the conversation.

import { streamChat } from "./api.js";
import { count, duration, element, find, say } from "./dom.js";

const TINY_SIDE = 128;

export const picturePart = (url) => ({ type: "image_url", image_url: { url } });

export class Turn {
  info = null;
  picture = null;
  answer = "";

  constructor({ prompt, pictures, earlier, modality, settings }) {
    const content = pictures.length ? [...pictures.map(picturePart), { type: "text", text: prompt }] : prompt;
    const messages = [...(earlier?.messages() ?? []), { role: "user", content }];
    this.prompt = prompt;
    this.request = { model: "bagel", messages, modalities: [modality], ...settings };
    this.node = find("#turn").content.firstElementChild.cloneNode(true);
    this.part(".prompt").textContent = prompt;
    this.part(".sources").append(...pictures.map((src) => element("img", { src, alt: "Source picture" })));
    this.part(".frame").hidden = modality !== "image";
    say(this.part(".follows"), earlier ? `after ${count(earlier.exchanges(), "earlier exchange")}` : "");
  }

  part(selector) {
    return this.node.querySelector(selector);
  }

  // The conversation up to and including this reply.
  messages() {
    const content = this.picture ? [picturePart(this.picture)] : this.answer;
    return [...this.request.messages, { role: "assistant", content }];
  }

  exchanges() {
    return this.messages().length / 2;
  }

  // Resolves with the error if there was one. `update` wraps every change to the page.
  async run(signal, update) {
    try {
      for await (const chunk of streamChat(this.request, signal)) update(() => this.#show(chunk));
      return null;
    } catch (error) {
      this.part(".state").textContent = signal.aborted ? "Cancelled" : "Failed";
      const reason = error instanceof TypeError ? "The connection to the server failed." : error.message;
      if (!signal.aborted) update(() => say(this.part(".error"), reason));
      return error;
    } finally {
      this.part("progress").hidden = true;
      this.part(".frame").hidden = !this.picture;
    }
  }

  #show({ choices: [{ delta }], progress, info }) {
    const state = this.part(".state");
    if (delta.role) state.textContent = "Queued";
    if (delta.reasoning_content) {
      this.part(".thought").hidden = false;
      this.part(".thought p").append(delta.reasoning_content);
      this.part(".thought p").scrollTop = this.part(".thought p").scrollHeight;
      state.textContent = "Thinking";
    }
    if (typeof delta.content === "string") {
      this.answer += delta.content;
      this.part(".answer").append(delta.content);
      state.textContent = "Answering";
    } else if (delta.content) {
      this.picture = delta.content[0].image_url.url;
    }
    if (progress) {
      Object.assign(this.part("progress"), { max: progress.steps, value: progress.step });
      state.textContent = `Denoising, step ${progress.step} of ${progress.steps}`;
    }
    if (info) this.#finish(info);
  }

  #finish(info) {
    this.info = info;
    const { width, height } = info.request;
    const facts = [this.picture ? `${width}×${height}` : count(info.usage.completion_tokens, "token")];
    if (info.finish_reason === "length") facts.push("stopped at the token limit");
    if (this.picture || info.request.temperature > 0) facts.push(`seed ${info.seed}`);
    this.part(".state").textContent = [...facts, duration(info.timings_ms.total)].join(" · ");
    if (this.picture) {
      const className = Math.max(width, height) <= TINY_SIDE ? "tiny" : "";
      this.part(".frame").append(element("img", { src: this.picture, alt: this.prompt, className }));
    }
  }
}
