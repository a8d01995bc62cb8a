// Requests to the server. Its error messages are for programmers, so each is replaced by one for the page's user.
const FAILURES = {
  401: "The token is no longer accepted.",
  403: "This library can't be changed from here.",
  404: "That photo is no longer in the library.",
  413: "That file is too large.",
};
const MAX_UPLOAD_BYTES = 1e6, SHRUNK_SIZE = 1024; // by default, nginx refuses a body of over 1 MB

export async function sendRequest(path, { body, method = body ? "POST" : "GET", signal, validationMessage } = {}) {
  const token = sessionStorage.getItem("token"), isJson = body && !(body instanceof FormData);
  const headers = {
    "x-requested-with": "fetch", // shows that the request is the page's own, even if a proxy rewrites Host
    ...(isJson && { "content-type": "application/json" }),
    ...(token && { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` }),
  };
  const response = await fetch(path, { method, headers, signal, body: isJson ? JSON.stringify(body) : body })
    .catch(() => { throw new Error("The server can't be reached. Is it still running?"); });
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("locked"));
  const message = (response.status === 422 && validationMessage) || FAILURES[response.status] || "The library didn't answer. Try again.";
  throw Object.assign(new Error(message), { status: response.status });
}

export const fetchJson = async (...request) => (await sendRequest(...request)).json();

export const buildPath = (path, parameters) => `${path}?${new URLSearchParams(parameters)}`;

// By script, because an <img> can't send the token. Resolves to whether there is a picture.
export async function loadThumbnail(image, id, size, signal) {
  const blob = await sendRequest(buildPath("thumbnail", { id, size }), { signal }).then((response) => response.blob()).catch(() => null);
  if (!blob || signal?.aborted) return false;
  const url = (image.src = URL.createObjectURL(blob));
  await image.decode().catch(() => {});
  URL.revokeObjectURL(url);
  return true;
}

// It fails for a format that the browser can't decode.
async function shrinkImage(file) {
  const bitmap = await createImageBitmap(file), scale = Math.min(SHRUNK_SIZE / Math.max(bitmap.width, bitmap.height), 1);
  const canvas = new OffscreenCanvas(Math.ceil(bitmap.width * scale), Math.ceil(bitmap.height * scale));
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.convertToBlob({ type: "image/jpeg", quality: 0.9 });
}

// A small copy of a file to search with, as a data URL.
export async function createPreview(file) {
  const body = new FormData();
  body.append("image", file.size > MAX_UPLOAD_BYTES ? await shrinkImage(file).catch(() => file) : file, file.name);
  const response = await sendRequest("preview", { body, validationMessage: `“${file.name}” is not a photo that can be read.` });
  const reader = new FileReader();
  reader.readAsDataURL(await response.blob());
  return new Promise((resolve) => { reader.onload = () => resolve(reader.result); });
}
