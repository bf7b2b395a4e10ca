// Pictures as tensors, and tensors as pictures.

import { h } from "../dom.js";

const CHANNELS = [1, 3, 4];
const SMALLEST_SIDE = 8;
const IMAGENET = { mean: [0.485, 0.456, 0.406, 0], deviation: [0.229, 0.224, 0.225, 1] };

/** From a byte of a pixel to the number that the model gets. */
export const SCALES = {
  "RGB, 0 to 255": (value) => value,
  "RGB, 0 to 1": (value) => value / 255,
  "RGB, −1 to 1": (value) => value / 127.5 - 1,
  "RGB, by ImageNet's mean and deviation": (value, channel) => (value / 255 - IMAGENET.mean[channel]) / IMAGENET.deviation[channel],
};

/** How a tensor of these sizes would hold pictures, or null if it would not. A size of -1 is any. */
export function pictureLayout(sizes) {
  if (![3, 4].includes(sizes?.length)) return null;
  const [a, b, c] = sizes.slice(-3);
  const areSides = (...sides) => sides.every((side) => side < 0 || side >= SMALLEST_SIDE);
  if (CHANNELS.includes(c) && areSides(a, b)) return { height: a, width: b, channels: c, channelsFirst: false };
  // Three sizes that begin with 1 are more often a batch of sequences.
  const first = sizes.length === 4 ? CHANNELS.includes(a) : a === 3;
  return first && areSides(b, c) ? { height: b, width: c, channels: a, channelsFirst: true } : null;
}

const placeIn = ({ height, width, channels, channelsFirst }, pixel, channel) =>
  channelsFirst ? channel * height * width + pixel : pixel * channels + channel;

/** `{ shape, values }` of one picture, stretched to the sides that the layout fixes. */
export async function toTensor(file, wanted, scale, maxValues) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not a picture that this browser can read`);
  });
  const [height, width] = ["height", "width"].map((side) => (wanted[side] < 0 ? bitmap[side] : wanted[side]));
  const layout = { ...wanted, height, width };
  if (height * width * layout.channels > maxValues) throw new Error(`${file.name} has too many pixels; make it smaller`);
  const context = new OffscreenCanvas(width, height).getContext("2d");
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, width, height);
  const { data } = context.getImageData(0, 0, width, height);
  const values = Array(height * width * layout.channels);
  for (let pixel = 0; pixel < height * width; pixel++) {
    const rgba = data.subarray(4 * pixel, 4 * pixel + 4);
    const own = layout.channels > 1 ? rgba : [Math.round(0.299 * rgba[0] + 0.587 * rgba[1] + 0.114 * rgba[2])];
    for (let channel = 0; channel < layout.channels; channel++) {
      values[placeIn(layout, pixel, channel)] = Math.round(scale(own[channel], channel) * 1e6) / 1e6;
    }
  }
  return { values, shape: layout.channelsFirst ? [layout.channels, height, width] : [height, width, layout.channels] };
}

/** Draws one picture's values as RGB, with `low` as black and `high` as white. */
export function toCanvas(values, layout, [low, high], label) {
  const { height, width, channels } = layout;
  const image = new ImageData(width, height);
  image.data.fill(255);
  for (let pixel = 0; pixel < height * width; pixel++) {
    for (let channel = 0; channel < Math.max(3, channels); channel++) {
      const value = values[placeIn(layout, pixel, channels > 1 ? channel : 0)];
      image.data[4 * pixel + channel] = (255 * (value - low)) / (high - low);
    }
  }
  const canvas = h("canvas", { width, height, role: "img", "aria-label": label });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}
