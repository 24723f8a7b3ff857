// The form in which the next request is put together.

import { button, count, element, find, say } from "./dom.js";

const PICTURE_TYPES = ["image/png", "image/jpeg", "image/webp"];
const PLACEHOLDERS = {
  Draw: "Describe a picture",
  Edit: "Say what to change",
  Ask: "Ask a question",
};

const form = find("#composer");
const prompt = find("#prompt");

export class Composer {
  #pictures = [];
  #earlier = null; // the turn whose conversation goes on
  #onChange;

  constructor({ onSubmit, onChange }) {
    this.#onChange = onChange;
    form.onsubmit = (event) => {
      event.preventDefault();
      const invalid = this.#settingInputs().find((input) => !input.validity.valid);
      if (invalid) {
        showSettings(true);
        invalid.reportValidity();
      } else if (prompt.value.trim() || this.#pictures.length) {
        onSubmit(this.#draft());
      } else {
        prompt.focus();
      }
    };
    prompt.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      find("#send").click();
    };
    for (const choice of form.elements.modality) choice.onchange = () => this.refresh();
    find("#show-settings").onclick = () => showSettings(find("#settings").hidden);
    this.#acceptFiles();
  }

  get hasPicture() {
    return this.#pictures.length > 0;
  }

  get hasContext() {
    return this.hasPicture || this.#earlier !== null;
  }

  // Change the parts that are given, and leave the others.
  set({ text = prompt.value, pictures = this.#pictures, earlier = this.#earlier, modality, think }) {
    prompt.value = text;
    this.#pictures = pictures;
    this.#earlier = earlier;
    if (modality) form.elements.modality.value = modality;
    if (think !== undefined) find("#think").checked = think;
    say(find("#composer-error"), "");
    this.refresh();
  }

  refresh() {
    const modality = form.elements.modality.value;
    const hasSource = this.hasPicture || this.#earlier?.messages().some((turn) => Array.isArray(turn.content));
    const verb = modality === "text" ? "Ask" : hasSource ? "Edit" : "Draw";
    find("#send").textContent = verb;
    prompt.placeholder = PLACEHOLDERS[verb];
    for (const label of form.querySelectorAll("[data-for]")) label.hidden = label.dataset.for !== modality;

    const chips = this.#pictures.map((src, index) =>
      chip(element("img", { src, alt: `Picture ${index + 1}` }), `Remove picture ${index + 1}`, () =>
        this.set({ pictures: this.#pictures.filter((_, other) => other !== index) }),
      ),
    );
    if (this.#earlier) {
      const label = `Continuing ${count(this.#earlier.exchanges(), "exchange")}: ${this.#earlier.prompt}`;
      chips.unshift(chip(element("span", {}, label), "Start afresh", () => this.set({ earlier: null })));
    }
    find("#context").replaceChildren(...chips);
    this.#onChange();
  }

  #settingInputs() {
    return [...form.querySelectorAll("#settings label:not([hidden]) input")];
  }

  #draft() {
    const settings = find("#think").checked ? { think: true } : {};
    for (const input of this.#settingInputs().filter(({ value }) => value !== "")) {
      settings[input.name] = input.type === "number" ? input.valueAsNumber : input.value;
    }
    const modality = form.elements.modality.value;
    return { prompt: prompt.value, pictures: this.#pictures, earlier: this.#earlier, modality, settings };
  }

  #acceptFiles() {
    const chooser = find("#files");
    find("#attach").onclick = () => chooser.click();
    chooser.onchange = async () => {
      await this.#add([...chooser.files]);
      chooser.value = ""; // so that the same file can be chosen again
    };
    document.onpaste = ({ clipboardData }) => this.#add([...clipboardData.files]);
    document.ondragover = (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.add("dropping");
    };
    document.ondragleave = ({ relatedTarget }) => relatedTarget || document.body.classList.remove("dropping");
    document.ondrop = (event) => {
      document.body.classList.remove("dropping");
      if (!event.dataTransfer.files.length) return;
      event.preventDefault();
      this.#add([...event.dataTransfer.files]);
    };
  }

  async #add(files) {
    const problems = [];
    for (const file of files) {
      const url = PICTURE_TYPES.includes(file.type) && (await asDataUrl(file));
      if (url) this.set({ pictures: [...this.#pictures, url] });
      else problems.push(`${file.name} is not a readable PNG, JPEG or WebP file.`);
    }
    say(find("#composer-error"), problems.join(" "));
  }
}

function showSettings(shown) {
  find("#settings").hidden = !shown;
  find("#show-settings").setAttribute("aria-expanded", shown);
}

function chip(content, label, remove) {
  const cross = button(remove, "×");
  cross.setAttribute("aria-label", label);
  return element("span", {}, content, cross);
}

function asDataUrl(file) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(reader.result);
    reader.readAsDataURL(file);
  });
}
