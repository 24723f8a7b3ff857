export const randomWord = () => crypto.getRandomValues(new Uint32Array(1))[0];

// Returns 128 random bits in hexadecimal. Over plain HTTP, `crypto.randomUUID` exists only on loopback.
export const randomId = () => Array.from({ length: 4 }, () => randomWord().toString(16).padStart(8, "0")).join("");
