// Runs an exported translator with onnxruntime-web (WebAssembly), the same package that a browser uses.
//
//   npm install
//   echo '[[57, 912, 2], [340, 2]]' | node client.mjs ../en-de/model.onnx
//
// Each row holds the token ids of the source prefix, if the model has one, and of a sentence, then the EOS token.
// Prints each row's best result as a line of JSON.
import { readFile } from "node:fs/promises";
import { text } from "node:stream/consumers";
import * as ort from "onnxruntime-web";

async function translateRows(session, rows, padId) {
  const sourceLength = rows.reduce((maxLength, row) => Math.max(maxLength, row.length), 0);
  const source = new Int32Array(rows.length * sourceLength).fill(padId);
  rows.forEach((row, rowIndex) => source.set(row, rowIndex * sourceLength));
  const inputs = { [session.inputNames[0]]: new ort.Tensor("int32", source, [rows.length, sourceLength]) };
  const { ids, lengths, scores, finished, steps } = await session.run(inputs);
  const [, resultCount, targetLength] = ids.dims;
  return rows.map((_, rowIndex) => {
    const bestIndex = rowIndex * resultCount;
    const start = bestIndex * targetLength;
    const getTokenValues = (tensor) => Array.from(tensor.data.subarray(start, start + lengths.data[bestIndex]));
    return {
      ids: getTokenValues(ids),
      score: scores.data[bestIndex],
      finished: Boolean(finished.data[bestIndex]),
      // Only a Universal Transformer has `steps`: the number of ACT steps for each token.
      steps: steps && getTokenValues(steps),
    };
  });
}

function parseRows(input) {
  const rows = JSON.parse(input.trim());
  const isRow = (row) => Array.isArray(row) && row.length > 0 && row.every((id) => id === (id | 0) && id >= 0);
  if (!Array.isArray(rows) || !rows.length || !rows.every(isRow)) {
    throw new Error("the input must be a JSON list of lists of token ids, such as [[57, 912, 2]]");
  }
  return rows;
}

try {
  if (process.argv.length !== 3) throw new Error("usage: node client.mjs model.onnx < ids.json");
  ort.env.wasm.numThreads = 1;
  const rows = parseRows(await text(process.stdin));
  const session = await ort.InferenceSession.create(await readFile(process.argv[2]));
  const manifest = JSON.parse(await readFile(`${process.argv[2]}.json`, "utf-8"));
  for (const result of await translateRows(session, rows, manifest.pad_id ?? 0)) console.log(JSON.stringify(result));
} catch (error) {
  console.error(`Error: ${error.message}`);
  process.exitCode = 1;
}
