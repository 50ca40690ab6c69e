"""What earlier releases pickled still opens. These bytes must never be regenerated."""

import base64
import pickle
import zlib

import numpy as np
from holding import guarded, same

import oddmul as om


def test_bit_matrices_and_semirings():
    stored = (
        "fCQC<0RR910001t25)3!ZFOvvj0r+%bWLG&a%p&!lawielqgF9j23QnZE$%mUt@1_WiD-XY;<X1a&lpLl#C2ta%E$0ZgX^Ubz^jtla!1F"
        "Zgp*Nd6bL?Ze(F{a$$LtlaxyUg_J`9Vw8uJQj{o50ZRi*0)~`m2aE+|ba`-Pl#`T<0(CKziHL`kQj{o51B?NDluk}gO8@`=|4RS=|Nlz>"
        "bd+L=Lk55V00963lysD0OA3ff0*Q2#VvG-OWMpl1Y%X(UZE138ZfBH?2vcQkX>w_9XOxqaC};<a17T!jl#`T<5pQH<ZFOueWq5FMWpi_B"
        "Z*G)~22^rkV`XHNlawfo2xD(<b97;Dbd)Je0*9201!-<@b##;|O8|$IXd@|00f&@~2y=B}baG*1bd*a0O9F<JPKT6?2w`G#Z)|mRWt2+;"
        "g_KT*l#B>%b!>ELaBO*$O8`p*hLlc+lxQI-O9F?Kj00h0WRyz<O9qCNPKT6ql!cU1luH0kbd*w*hLkP"
    )
    bits, own = pickle.loads(base64.b85decode(stored))
    same(bits, np.eye(3, 10, 7).T)
    same(om.semiring.matmul(guarded([[1.0, 5.0]]), [[2.0], [1.0]], own), [[14.0]])


def test_reductions_and_rulebooks():
    stored = (
        "c-nPRO>fgc5cNl#6tx!)z+Xr&5eE(&KmtW5QdhE2#DSZ&wikAl_(S_an@WiG5Qj>8>+nDM2W7mrn-IZD>ltfj-h2CIZ$`haL(eVyqRR8atY?"
        "ztCSzUDqAI~YSw80XaDEHlVQQm9ltRPe$M3Fv@z5s?*oaD@H$Z%>l8okHpZ3`7s+LSChdTZwX~uGdw2>%lqv4!*JJ<s82%<Ew1bdQXRgsF40"
        "Y9DcGgr`tU<Y<mpn}2_ZN1+>+@1Jc2wefa>Iy<Kas?VlK%yRdoLr*J7WtqL@$HE+sYY#jkKD?_mPw*C{mK+NU{d?+Z^Kd})>`1j!f#Zzw|d^"
        "6tC~uMhMF}?t7?S=%OQQVbL<>YDAi6Xqlf%-#bn9Wi4xZg|F>wBLd^<dOgOC>CX+9fyrdFc9wwO8W+1JpkP5p#y4Z>;O;K-V=&NKiEY^ZbNj"
        "G56a8y}UDlKu;ZYZu2FJ0zc$vyh9g}I-i9ZQ%JpF|{RfWNm<t~aO!n*#9)?tXUXq4nQD9LE<AxZH<$8q&M@w0$SOw_kq0gMJTZIIxtz<MWo6"
        "e;8Op-1q?a1+u-~v+?*}TrUqf4&&%3MhBb?+~Sl{nys9%{4HPnU&d!7IR-f<ITkUHm~;oTKZFn~VE"
    )
    spread, variance, rulebook = pickle.loads(zlib.decompress(base64.b85decode(stored)))
    assert (spread(np.array([3.0, 9, 4])), variance) == (6, om.reduce.var)
    features, weights = np.float32([[1], [10], [100]]), np.ones((3, 1, 1), np.float32)
    same(om.sparse.conv(features, weights, rulebook), [[11], [11], [100]])
    same(om.sparse.conv_backward(features, weights, rulebook, features).features, [[11], [11], [100]])
