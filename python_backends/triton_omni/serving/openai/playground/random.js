// Returns 128 random bits in hexadecimal. Over plain HTTP, `crypto.randomUUID` exists only on loopback.
export const randomId = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");
