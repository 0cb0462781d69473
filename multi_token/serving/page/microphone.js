// Starts a recording. Once `end` has been called the microphone is off, and `clip` gives its file, or null if the
// browser was still asking for permission. `onStart` is called as the microphone goes on.
export function record(onStart) {
  let end;
  const ended = new Promise((resolve) => (end = () => resolve(null)));
  return { end, clip: capture(ended, onStart) };
}

const turnOff = (microphone) => microphone.getTracks().forEach((track) => track.stop());

async function capture(ended, onStart) {
  if (!navigator.mediaDevices) throw new Error("browsers allow it only on localhost or over HTTPS");
  const asking = navigator.mediaDevices.getUserMedia({ audio: true });
  const microphone = await Promise.race([asking, ended]);
  if (!microphone) {
    asking.then(turnOff, () => {}); // Permission may still come.
    return null;
  }
  try {
    const recorder = new MediaRecorder(microphone);
    const recorded = new Promise((resolve) => (recorder.ondataavailable = ({ data }) => resolve(data)));
    recorder.start();
    onStart();
    await Promise.race([ended, recorded]);
    recorder.stop();
    turnOff(microphone);
    return new File([await recorded], "recording");
  } finally {
    turnOff(microphone);
  }
}
