const UNREACHABLE = "The server cannot be reached. Check that dyko review is still running.";

/** Sends a request to `/api/<path>`, and throws an error with the server's message unless it succeeds. */
export async function sendRequest(path: string, init: RequestInit = {}): Promise<Response> {
  const response = await fetch(`/api/${path}`, init).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (!response.ok) throw new Error((await response.text()) || response.statusText);
  return response;
}

/** Sends `body` as JSON, or a file as it is, and parses the JSON response. */
export async function requestJson<T>(path: string, body?: unknown, init: RequestInit = {}): Promise<T> {
  if (body !== undefined) {
    const isFile = body instanceof Blob;
    init = {
      method: "POST",
      ...init,
      body: isFile ? body : JSON.stringify(body),
      headers: { "Content-Type": isFile ? "application/octet-stream" : "application/json", ...init.headers },
    };
  }
  return (await sendRequest(path, init)).json();
}

export function getSlidePath(slideId: string, resource: string): string {
  return `slides/${encodeURIComponent(slideId)}/${resource}`;
}

export function saveBlob(blob: Blob, fileName: string): void {
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: fileName }).click();
  URL.revokeObjectURL(href);
}

/** Downloads `path` under the name that the server gives it. A plain link would hide an error. */
export async function downloadFile(path: string): Promise<void> {
  const response = await sendRequest(path);
  const name = response.headers.get("Content-Disposition")?.split("''")[1] ?? "download";
  saveBlob(await response.blob(), decodeURIComponent(name));
}
