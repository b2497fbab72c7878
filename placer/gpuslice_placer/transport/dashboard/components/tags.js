// A grant's tags, each written as KEY=VALUE, which is how the filter finds it.
import { html } from "../ui.js";

export const tagTexts = (tags) => Object.entries(tags ?? {}).map((pair) => pair.join("=")).sort();

export const Tags = ({ tags }) => tagTexts(tags).map((text) => html` <bdi class="badge tag">${text}</bdi>`);
