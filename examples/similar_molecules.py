"""Find the molecules most like aspirin among the 5000 from the NCI that come with RDKit, and draw them."""

import argparse
from pathlib import Path

import numpy as np
from rdkit import Chem, DataStructs, RDConfig, RDLogger
from rdkit.Chem import Draw, rdFingerprintGenerator

import oddmul as om

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--molecules", type=int, default=5000, help="the most to use")
parser.add_argument("--picture", default="similar_molecules.png")
options = parser.parse_args()

RDLogger.DisableLog("rdApp.*")  # a few entries do not parse, and are left out
entries = Path(RDConfig.RDDataDir, "NCI", "first_5K.smi").read_text().splitlines()[: options.molecules]
parsed = map(Chem.MolFromSmiles, ["CC(=O)Oc1ccccc1C(=O)O", *(entry.split()[0] for entry in entries)])
molecules = [molecule for molecule in parsed if molecule]

prints = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=2048).GetFingerprints(molecules)
data = np.frombuffer(b"".join(map(DataStructs.BitVectToBinaryText, prints)), np.uint8).reshape(-1, 256)
bits = om.BitMatrix.from_packed(data, bitorder="little")

similarities, rows = om.binary.nearest(bits[0], bits, 8, metric="tanimoto")
agrees = list(similarities) == sorted(DataStructs.BulkTanimotoSimilarity(prints[0], prints))[:-9:-1]
print(f"The nearest to aspirin have similarities {similarities[1:].round(2)}. RDKit agrees: {agrees}.")
print(f"{len(om.binary.within(bits[1:], min_similarity=0.7)[0])} pairs of {len(bits) - 1} molecules reach 0.7.")

legends = ["aspirin", *(f"{similarity:.2f}" for similarity in similarities[1:])]
Draw.MolsToGridImage([molecules[row] for row in rows], molsPerRow=4, legends=legends).save(options.picture)
